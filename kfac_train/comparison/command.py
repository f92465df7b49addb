"""Train a recipe with K-FAC and with other optimizers, and compare steps and seconds."""

import importlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kfac_train.comparison.ledger import open_ledger
from kfac_train.comparison.options import CompareOptions
from kfac_train.comparison.outcome import Outcome
from kfac_train.comparison.recipe_study import RecipeStudy
from kfac_train.comparison.report import for_terminal, write_files
from kfac_train.runtime import console, distributed
from kfac_train.runtime.errors import UsageError
from kfac_train.settings import command_line
from kfac_train.training.checkpoints.run_folder import default_folder

RECIPES = ("cifar", "imagenet", "lm", "preference")


def make_parser() -> command_line.Parser:
    parser = command_line.Parser(
        "kfac_train.compare",
        __doc__,
        usage="%(prog)s RECIPE [flags] [the recipe's flags]",
        epilog="Any other flag goes to the recipe, for all arms. --log-dir is the comparison's "
        "folder. What an earlier comparison left there is moved to a subfolder.",
    )
    parser.add_argument("recipe", choices=RECIPES)
    command_line.add_options(parser, CompareOptions)
    parser.add_argument(
        "--resume",
        nargs="?",
        const=True,
        metavar="FILE",
        help="reuse the finished runs in --log-dir; with a FILE, it is the recipe's flag",
    )
    return parser


def _publish(outcome: Outcome, folder: Path) -> None:
    plot = write_files(outcome, folder)
    console.say(f"\n{for_terminal(outcome)}\n\nReport: {folder / 'report.md'}\nPlot:   {plot}")


def compare(arguments: Sequence[str]) -> None:
    own, rest = make_parser().parse_known_args(arguments)
    values: dict[str, Any] = command_line.as_values(own)
    recipe = importlib.import_module(f"kfac_train.recipes.{values.pop('recipe')}").RECIPE
    resume = values.pop("resume", None)
    options = CompareOptions(**values)
    shared = recipe.read_flags([*rest, "--resume", resume] if isinstance(resume, str) else rest)
    distributed.join_slurm_tasks()
    if distributed.planned_world_size() > 1:
        raise UsageError("compare runs in one process: start it with python, not torchrun")
    log_dir = shared.pop("log_dir", None)
    if options.redraw:
        if log_dir is None:
            raise UsageError("--redraw needs the --log-dir of a finished comparison")
        _publish(Outcome.read(Path(log_dir)), Path(log_dir))
        return
    name = f"compare-{recipe.name}"
    folder = Path(log_dir or default_folder(name, shared | values))
    with console.each_warning_once():
        study = RecipeStudy(recipe, shared, options)
        with open_ledger(folder, resume is True or options.retime) as ledger:
            outcome = study.run(ledger, arguments)
            outcome.write(folder)
            _publish(outcome, folder)
