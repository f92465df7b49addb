"""`python -m kfac_train.sample`."""

from kfac_train.recipes.command_line import run_command
from kfac_train.recipes.sample import sample

if __name__ == "__main__":
    run_command(sample)
