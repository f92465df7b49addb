"""What the recipes share: flags in, a task built, and the one trainer run on it."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import nn

from kfac_train.criteria import CriterionConfig, CriterionsFactory
from kfac_train.data.examples import Examples
from kfac_train.optimizers.arm import TaskKind
from kfac_train.optimizers.registry import ARMS
from kfac_train.recipes import command_line, kfac_pytorch_flags
from kfac_train.runtime import distributed
from kfac_train.runtime.allocator import keep_freed_memory
from kfac_train.runtime.errors import UsageError
from kfac_train.runtime.options import OptionType, flag, option, option_types
from kfac_train.training import Callback, Trainer
from kfac_train.training.options import TrainingOptions

SGD_SETTINGS = ("base_lr", "momentum", "weight_decay")
# A default on the left gives way when the user sets something on the right.
_DISPLACED_BY = {
    "kfac_step_size": ("kfac_step_control", "kfac_kl_clip"),
    "kfac_damping": ("kfac_relative_damping",),
    "warmup_epochs": ("warmup_fraction",),
}


@dataclass(kw_only=True)
class RecipeOptions(TrainingOptions):
    """model and criterion"""

    model: str = option("", "a name, or package.module:factory", on_resume="refuse")
    criterion: str = option("", "a name, or package.module:Class", on_resume="refuse")
    criterion_option: tuple[str, ...] = option(
        (), "NAME=VALUE options of your own criterion", on_resume="ignore"
    )


@dataclass
class Task:
    """What a recipe makes of its options."""

    description: str
    make_model: Callable[[], nn.Module]
    train_data: Examples
    val_data: Examples | None
    callbacks: Sequence[Callback] = ()
    # Whether a parameter can go unused in a batch, which DDP must then search for.
    may_idle: bool = True
    # For each flag that names content, a short text that is equal wherever the content is.
    fingerprints: Mapping[str, str] = field(default_factory=dict)
    # Wrong results of version 0.1 that apply to this task, said when one of its runs is resumed.
    corrections: Sequence[str] = ()


_Options = TypeVar("_Options", bound=RecipeOptions)


class Job(NamedTuple):
    options: Any
    criterion: CriterionConfig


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
        parser = command_line.Parser(f"kfac_train.{self.name}", self.description)
        command_line.add_options(parser, self.options, self._describe_default)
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
        shared = self._base_defaults().get(field.name, field.default)
        kinds = self.task_kinds(self._base_defaults())[:1]
        tuned = {name: arm.defaults_for(kinds, self.defaults) for name, arm in ARMS.items()}
        by_arm = {name: t[field.name] for name, t in tuned.items() if field.name in t}
        if by_arm:
            return ", ".join(f"{arm} {command_line.show(value)}" for arm, value in by_arm.items())
        return "" if shared is None else command_line.show(shared)

    def read_flags(self, arguments: Sequence[str]) -> dict[str, Any]:
        """The values that a command line gives, in our own flags and without defaults."""
        values = command_line.parsed(self.parser(), arguments)
        return (
            kfac_pytorch_flags.translate(values)
            if self.name in kfac_pytorch_flags.KAISA
            else values
        )

    def _defaults_for(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Later layers win: the recipe's, its arm's, the variant's, the backend's, the preset's."""
        preset = kfac_pytorch_flags.KAISA[self.name] if "preset" in given else {}
        if given.get("optimizer", "sgd") != "sgd":  # The preset's rates and K-FAC are for SGD.
            preset = {n: v for n, v in preset.items() if not n.startswith(("kfac_", *SGD_SETTINGS))}
        values = self._base_defaults()
        chosen = {**values, **preset, **given}
        arm = TrainingOptions(
            **{name: given[name] for name in ARMS["sgd"].flags if name in given}
        ).arm
        theirs = arm == "kfac" and chosen.get("kfac_backend") == "kfac-pytorch"
        # kfac-pytorch's step is close to SGD's in length, so SGD's rates suit it.
        values |= ARMS["sgd" if theirs else arm].defaults_for(self.task_kinds(chosen), chosen)
        values |= self.variants(chosen)
        if chosen.get("kfac_backend") == "kfac-pytorch":
            values |= kfac_pytorch_flags.BACKEND_DEFAULTS
        values |= preset
        for name, rivals in _DISPLACED_BY.items():
            if any({**preset, **given}.get(rival) not in (None, "fixed") for rival in rivals):
                values.pop(name, None)
        return values

    def resolve(self, given: Mapping[str, Any]) -> Job:
        """Fill in the defaults of the arm that `given` selects, and check everything."""
        values = self._defaults_for(given) | dict(given)
        values.pop("preset", None)
        own = option_types(self.options)
        options = self.options(**{name: value for name, value in values.items() if name in own})
        for_criterion = {name: value for name, value in values.items() if name not in own}
        return Job(options, self._criterion(options, for_criterion, given))

    def search_ranges(self, options: RecipeOptions) -> Mapping[str, tuple[float, float]]:
        """What to search for the arm that these options select."""
        return ARMS[options.arm].search_ranges(self.task_kinds(vars(options))[0], options)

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
        options = job.options
        device = distributed.choose_device(options.device)
        with distributed.process_group(device, options.dist_backend, options.dist_timeout):
            task = self.build_task(options, device)
            task.callbacks = [*task.callbacks, *callbacks]
            return RecipeTrainer(self.name, task, job).fit()

    def run(self, arguments: Sequence[str]) -> dict[str, Any]:
        given = self.read_flags(arguments)
        job = self.resolve(given)
        if self.name in kfac_pytorch_flags.KAISA:
            kfac_pytorch_flags.advise(self.name, given, job.options)
        return self.train(job)

    def main(self) -> None:
        keep_freed_memory()
        command_line.run_command(self.run)


class RecipeTrainer(Trainer):
    """The trainer, given a recipe's options whole so that all of them are saved and compared."""

    def __init__(self, name: str, task: Task, job: Job) -> None:
        super().__init__(
            task.make_model,
            task.train_data,
            task.val_data,
            criterion=job.criterion,
            callbacks=task.callbacks,
            options=job.options,
        )
        self._name = name
        self._may_idle = task.may_idle
        self._say(task.description)

    def _make_options(self, settings: dict[str, Any]) -> TrainingOptions:
        return settings["options"]
