"""What the recipes share: flags in, a task built, and the one trainer run on it."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch

from kfac_train.arms.arm import TaskKind
from kfac_train.arms.kfac_options import flags_of_the_preconditioner_alone
from kfac_train.arms.registry import ARMS, select_arm
from kfac_train.criteria import CriterionConfig, CriterionsFactory
from kfac_train.recipes import kfac_pytorch_flags
from kfac_train.runtime.allocator import keep_freed_memory
from kfac_train.runtime.errors import UsageError, first_line
from kfac_train.settings import command_line, config_file, merge
from kfac_train.settings.options import OptionType, flag, option, option_types
from kfac_train.training import Callback, Trainer
from kfac_train.training.checkpoints import settings as stored_settings
from kfac_train.training.options import TrainingOptions, check_one_rate
from kfac_train.training.run import TrainingRun, job_values
from kfac_train.training.task import Job, Task

__all__ = ["Job", "Recipe", "RecipeOptions", "Task"]

SGD_SETTINGS = ("lr", "base_lr", "momentum", "weight_decay")
_EPILOG = (
    "The defaults shown are for training the default model from scratch. Fine-tuning has its own, "
    "and a run's config.json records those that it used. Among them, sgd+KFAC is SGD with the KFAC "
    "preconditioner, and no-curvature is --optimizer kfac with --kfac-update-freq 0."
)


@dataclass(kw_only=True)
class RecipeOptions(TrainingOptions):
    """criterion (the loss)"""

    model: str = option("", "a name, or package.module:factory", on_resume="refuse")
    criterion: str = option(
        "", "one of those listed below, or package.module:Class", on_resume="refuse"
    )
    criterion_option: tuple[str, ...] = option(
        (), "NAME=VALUE options of your own criterion", on_resume="ignore"
    )


_Options = TypeVar("_Options", bound=RecipeOptions)


@dataclass(kw_only=True)
class Recipe(Generic[_Options]):
    """A command, such as `python -m kfac_train.cifar`.

    Attributes:
        criteria: The registry's name for each name that `--criterion` takes; the first is the
            default.
        defaults: Values in place of the options' own, for all arms.
        task_kinds: Given the options so far, which of each arm's tables apply. Later ones win.
        variants: More values on top, for all arms, given the options so far.
    """

    name: str
    description: str
    options: type[_Options]
    build_task: Callable[[_Options, torch.device], Task]
    criteria: Mapping[str, str]
    defaults: Mapping[str, Any]
    task_kinds: Callable[[Mapping[str, Any]], Sequence[TaskKind]]
    variants: Callable[[Mapping[str, Any]], Mapping[str, Any]] = field(default=lambda values: {})

    def parser(self) -> command_line.Parser:
        parser = command_line.Parser(f"kfac_train.{self.name}", self.description, epilog=_EPILOG)
        parser.add_argument(
            "--config",
            metavar="FILE",
            action="append",
            help="flags as TOML, or a run's config.json; later files override earlier ones, "
            "and flags override them all",
        )
        command_line.add_options(parser, self.options, self._describe_default, TrainingOptions)
        group = parser.add_argument_group("options of the criteria: " + ", ".join(self.criteria))
        users: dict[str, dict[str, tuple[OptionType, dataclasses.Field[Any]]]] = {}
        for name, registered in self.criteria.items():
            options = CriterionsFactory.lookup(registered).Options
            for own in dataclasses.fields(options):
                users.setdefault(own.name, {})[name] = option_types(options)[own.name], own
        for by_criterion in users.values():
            defaults = [
                f"{name} {self._describe_default(f)}" for name, (_, f) in by_criterion.items()
            ]
            command_line.add_flag(group, *next(iter(by_criterion.values())), ", ".join(defaults))
        if self.name in kfac_pytorch_flags.KAISA:
            kfac_pytorch_flags.add_flags(parser)
        return parser

    def _base_defaults(self) -> dict[str, Any]:
        return {"criterion": next(iter(self.criteria)), **self.defaults}

    def _describe_default(self, field: dataclasses.Field[Any]) -> str:
        base = self._base_defaults()
        shared = base.get(field.name, field.default)
        kinds = self.task_kinds(base)
        # Beside `--optimizer kfac`, the arm named "kfac" would be taken for `KFACOptimizer`.
        labelled = {"sgd+KFAC" if name == "kfac" else name: arm for name, arm in ARMS.items()}
        tuned = {label: arm.defaults_for(kinds, base) for label, arm in labelled.items()}
        by_arm = [
            f"{arm} {command_line.show(table[field.name])}"
            for arm, table in tuned.items()
            if table.get(field.name) is not None
        ]
        for_all = [] if shared is None else [command_line.show(shared)]
        if by_arm and for_all and len(by_arm) < len(tuned):
            return ", ".join([*by_arm, f"others {for_all[0]}"])
        return ", ".join(by_arm or for_all)

    def read_flags(self, arguments: Sequence[str]) -> dict[str, Any]:
        """The values that a command line gives: its config files in order, and then its flags."""
        flags = self._read(arguments)
        check_one_rate(flags)
        layers = [*map(self._read_config, flags.pop("config", ())), flags]
        values = merge.merge(self.options, *layers)
        # Each NAME=VALUE pair is a setting of its own, so a later layer replaces only its names.
        pairs = [pair for layer in layers for pair in layer.get("criterion_option", ())]
        if by_name := {flag(pair.partition("=")[0]): pair for pair in pairs}:
            values["criterion_option"] = tuple(by_name.values())
        return values

    def _read(self, arguments: Sequence[str]) -> dict[str, Any]:
        values = command_line.parsed(self.parser(), arguments)
        translated = self.name in kfac_pytorch_flags.KAISA
        return kfac_pytorch_flags.translate(values) if translated else values

    def _read_config(self, name: str) -> dict[str, Any]:
        try:
            content = config_file.read_config(Path(name))
            if stored_settings.is_a_runs_config(content):
                content = stored_settings.for_a_new_run(content, self.options)
            else:
                check_one_rate(content)
            return self._read(config_file.as_words(content, self.parser()))
        except (OSError, ValueError) as error:
            raise UsageError(f"--config {name}: {first_line(error)}") from None

    def _default_layers(self, asked: Mapping[str, Any]) -> list[Mapping[str, Any]]:
        """The defaults that suit what was asked for, from the most general to the most specific."""
        base = self._base_defaults()
        if asked.keys() & flags_of_the_preconditioner_alone().keys():
            base["optimizer"] = "sgd"  # Those flags ask for `KFAC`, whatever the recipe prefers.
        preset = kfac_pytorch_flags.KAISA[self.name] if "preset" in asked else {}
        if asked.get("optimizer", "sgd") != "sgd":  # The preset's rates and K-FAC are for SGD.
            preset = {n: v for n, v in preset.items() if not n.startswith(("kfac_", *SGD_SETTINGS))}
        chosen = {**base, **preset, **asked}
        arm, kinds = select_arm(chosen), self.task_kinds(chosen)
        theirs = chosen.get("kfac_backend") == "kfac-pytorch"
        # kfac-pytorch's step is close to SGD's in length, so SGD's rates suit it.
        tuned = (ARMS["sgd"] if theirs and arm.name == "kfac" else arm).defaults_for(kinds, chosen)
        if "kfac_step_size" in tuned:
            tuned["kfac_step_control"] = "fixed"  # The length was tuned for this control only.
        if arm.scales_default_rate and "text-fine-tuning" not in kinds:
            tuned["base_lr"] = tuned.pop("lr")
        backend = kfac_pytorch_flags.BACKEND_DEFAULTS if theirs else {}
        return [arm.own_defaults, base, tuned, self.variants(chosen), backend, preset]

    def resolve(self, given: Mapping[str, Any], stored: Mapping[str, Any] | None = None) -> Job:
        """Merge the given values over a stored run's settings and the defaults, and check them."""
        inherited = stored_settings.inherited(given, stored or {}, self.options)
        values = merge.resolve(self.options, self._default_layers, inherited, given)
        values.pop("preset", None)
        own = option_types(self.options)
        options = self.options(**{name: value for name, value in values.items() if name in own})
        for_criterion = {name: value for name, value in values.items() if name not in own}
        return Job(options, self._criterion(options, for_criterion, given))

    def search_ranges(self, options: RecipeOptions) -> Mapping[str, tuple[float, float]]:
        """What to search for the arm that these options select."""
        ranges = dict(options.arm.search_ranges(self.task_kinds(vars(options))[0], options))
        if "lr" in ranges:  # The range moves with a default rate that was scaled.
            low, high = ranges["lr"]
            ranges["lr"] = low * options.rate_scale, high * options.rate_scale
        return ranges

    def _criterion(
        self, options: RecipeOptions, values: dict[str, Any], given: Mapping[str, Any]
    ) -> CriterionConfig:
        name = options.criterion
        if name not in self.criteria and ":" not in name:
            raise UsageError(
                f"--criterion {name!r} is unknown: choose from {', '.join(self.criteria)}, "
                "or give package.module:Class"
            )
        name = self.criteria.get(name, name)
        criterion = CriterionsFactory.lookup(name)
        types = option_types(criterion.Options)
        values = {key: value for key, value in values.items() if key in types or key in given}
        if options.criterion_option:
            parser = command_line.Parser(f"kfac_train.{self.name}", None)
            command_line.add_options(parser, criterion.Options)
            pairs = [pair.partition("=") for pair in options.criterion_option]
            try:
                values |= command_line.parsed(
                    parser, [flag(key) + sign + text for key, sign, text in pairs]
                )
            except UsageError as error:
                raise UsageError(f"--criterion-option: {error}") from None
        return CriterionConfig(name, criterion.typed_options(CriterionConfig(name, values)))

    def train(self, job: Job, callbacks: Sequence[Callback] = ()) -> dict[str, Any]:
        """With exactly these settings."""
        return RecipeTrainer(self, job_values(job), callbacks, job).fit()

    def run(self, arguments: Sequence[str]) -> dict[str, Any]:
        return RecipeTrainer(self, self.read_flags(arguments)).fit()

    def main(self) -> None:
        keep_freed_memory()
        command_line.run_command(self.run)


class RecipeTrainer(Trainer):
    """The trainer, with a recipe to resolve its settings and to make its task."""

    def __init__(
        self,
        recipe: Recipe[Any],
        given: dict[str, Any],
        callbacks: Sequence[Callback] = (),
        job: Job | None = None,
    ) -> None:
        self._recipe = recipe
        self._name = recipe.name
        self._given = given
        self._more_callbacks = callbacks
        self._job = job

    def _resolve(self, stored: Mapping[str, Any]) -> Job:
        return self._job or self._recipe.resolve(self._given, stored)

    def _make_task(self, job: Job) -> Task:
        if self._job is None and self._name in kfac_pytorch_flags.KAISA:
            kfac_pytorch_flags.advise(self._name, self._given, job.options)
        task = self._recipe.build_task(job.options, self.device)
        return dataclasses.replace(task, callbacks=[*task.callbacks, *self._more_callbacks])

    def _warn_of_unused(self, run: TrainingRun) -> None:
        if self._job is None:  # A resolved job lists every setting, and not only those given.
            super()._warn_of_unused(run)

    def _identity(self) -> dict[str, Any]:
        return self._given
