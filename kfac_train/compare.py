"""`python -m kfac_train.compare`."""

from kfac_train.comparison.command import compare
from kfac_train.runtime.allocator import keep_freed_memory
from kfac_train.settings.command_line import run_command

if __name__ == "__main__":
    keep_freed_memory()
    run_command(compare)
