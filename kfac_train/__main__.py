"""`kfac-train COMMAND ...`, which is `python -m kfac_train.COMMAND ...`."""

import argparse
import runpy
import sys

COMMANDS = ("cifar", "imagenet", "lm", "preference", "compare", "predict", "sample", "export")


def main() -> None:
    parser = argparse.ArgumentParser(
        "kfac-train",
        usage="%(prog)s COMMAND [flags]",
        epilog="`kfac-train COMMAND --help` lists a command's flags.",
    )
    parser.add_argument("command", choices=COMMANDS)
    command = parser.parse_args(sys.argv[1:2]).command
    del sys.argv[1]
    sys.path.insert(0, "")  # As under `python -m`, a factory may be in the current folder.
    runpy.run_module(f"kfac_train.{command}", run_name="__main__")


if __name__ == "__main__":
    main()
