"""`python -m kfac_train.export`."""

from kfac_train.recipes.command_line import run_command
from kfac_train.recipes.export import export

if __name__ == "__main__":
    run_command(export)
