"""`python -m kfac_train.export`."""

from kfac_train.recipes.export import export
from kfac_train.settings.command_line import run_command

if __name__ == "__main__":
    run_command(export)
