"""`python -m kfac_train.sample`."""

from kfac_train.recipes.sample import sample
from kfac_train.settings.command_line import run_command

if __name__ == "__main__":
    run_command(sample)
