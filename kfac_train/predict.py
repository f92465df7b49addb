"""`python -m kfac_train.predict`."""

import io
import sys

from kfac_train.recipes.predict import predict
from kfac_train.settings.command_line import run_command

if __name__ == "__main__":
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # The locale's may lack a name's letters.
    run_command(predict)
