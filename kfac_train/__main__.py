"""`kfac-train COMMAND ...`, which is `python -m kfac_train.COMMAND ...`."""

import argparse
import runpy
import sys

COMMANDS = {
    "cifar": "train a ResNet on CIFAR-10, CIFAR-100 or digits",
    "imagenet": "train or fine-tune a classifier on your own folders of images",
    "lm": "train or fine-tune a language model on text",
    "preference": "tune a language model on pairs of better and worse answers",
    "compare": "compare optimizers on one of those four recipes",
    "predict": "classify images with a trained model",
    "sample": "generate text with a trained model",
    "export": "write a trained model in a form that opens without this package",
}


def main() -> None:
    parser = argparse.ArgumentParser(
        "kfac-train",
        usage="%(prog)s COMMAND [flags]",
        description="\n".join(f"{name:<12}{job}" for name, job in COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        epilog="`kfac-train COMMAND --help` lists a command's flags.",
    )
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND", help="one of the above")
    command = parser.parse_args(sys.argv[1:2]).command
    del sys.argv[1]
    sys.path.insert(0, "")  # As under `python -m`, a factory may be in the current folder.
    runpy.run_module(f"kfac_train.{command}", run_name="__main__")


if __name__ == "__main__":
    main()
