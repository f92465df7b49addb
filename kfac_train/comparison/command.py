"""Train a recipe with K-FAC and with other optimizers, and compare steps and seconds."""

import importlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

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
        "folder: the same command with the same folder runs only what is missing.",
    )
    parser.add_argument("recipe", choices=RECIPES)
    command_line.add_options(parser, CompareOptions)
    return parser


def _publish(outcome: Outcome, folder: Path) -> None:
    plot = write_files(outcome, folder)
    console.say(f"\n{for_terminal(outcome)}\n\nReport: {folder / 'report.md'}\nPlot:   {plot}")


def compare(arguments: Sequence[str]) -> None:
    own, rest = make_parser().parse_known_args(arguments)
    values: dict[str, Any] = command_line.as_values(own)
    recipe = importlib.import_module(f"kfac_train.recipes.{values.pop('recipe')}").RECIPE
    options = CompareOptions(**values)
    shared = recipe.read_flags(rest)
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
    outcome = RecipeStudy(recipe, shared, options, folder).run(arguments)
    outcome.write(folder)
    _publish(outcome, folder)
