"""Messages to the person at the terminal. Only rank 0 speaks."""

import os
import sys

from tqdm import tqdm

from kfac_train.runtime import distributed


def say(message: str) -> None:
    if not distributed.is_rank_zero():
        return
    try:
        tqdm.write(message, file=sys.stdout)
        sys.stdout.flush()
    except BrokenPipeError:  # The reader has gone, as `head` does. The run is still wanted.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def warn(message: str) -> None:
    if distributed.is_rank_zero():
        tqdm.write(f"warning: {message}", file=sys.stderr)
