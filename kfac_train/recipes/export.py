"""Write a run's model to a folder that opens without this package.

A language model opens in transformers, and an image model through torch.export.
"""

from collections.abc import Sequence
from pathlib import Path

from kfac_train.recipes.exports import images, language, program
from kfac_train.recipes.language_state import restore_language_model
from kfac_train.recipes.saved_classifier import restore_classifier
from kfac_train.recipes.saved_runs import is_image_run
from kfac_train.runtime import console
from kfac_train.runtime.errors import UsageError, first_line
from kfac_train.runtime.files import PARTIAL_PREFIX, atomic_folder
from kfac_train.settings import command_line
from kfac_train.training.checkpoints.run_folder import open_checkpoint


def export(arguments: Sequence[str]) -> None:
    parser = command_line.Parser("kfac_train.export", __doc__, usage="%(prog)s RUN FOLDER [flags]")
    add = parser.add_argument
    add("run", metavar="RUN", help="a checkpoint, or a run's folder for its newest checkpoint")
    add("folder", metavar="FOLDER", help="a new or empty folder")
    add("--model", default=None, help="package.module:factory, if the run was trained with one")
    flags = parser.parse_args(arguments)
    path, folder = Path(flags.run).expanduser(), Path(flags.folder).expanduser()
    others = [file for file in folder.glob("*") if not file.name.startswith(PARTIAL_PREFIX)]
    if others or folder.is_file():
        raise UsageError(f"{folder} already holds something: give a new or empty folder")
    checkpoint = open_checkpoint(path)
    if is_image_run(checkpoint):
        write, call = images.prepare(restore_classifier(checkpoint, path, flags.model))
    else:
        write, call = language.prepare(restore_language_model(checkpoint, path, flags.model))
    try:
        with atomic_folder(folder) as partial:
            write(partial)
    except Exception as error:  # safetensors and tokenizers do not report a full disk as OSError.
        raise UsageError(f"cannot write to {folder}: {first_line(error)}") from None
    call = call.format(folder=str(folder), program=str(folder / program.FILE))
    console.say(f"Wrote {folder}. Load it with {call}")
