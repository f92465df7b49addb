"""Messages to the person at the terminal. Only rank 0 speaks."""

import sys

from tqdm import tqdm

from kfac_train import distributed


def say(message: str) -> None:
    if distributed.speaks():
        tqdm.write(message, file=sys.stdout)
        sys.stdout.flush()


def warn(message: str) -> None:
    if distributed.speaks():
        tqdm.write(f"warning: {message}", file=sys.stderr)
