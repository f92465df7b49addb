"""The flags of `compare`."""

from dataclasses import dataclass

from kfac_train.arms.registry import ARMS
from kfac_train.runtime.errors import UsageError
from kfac_train.settings.options import NON_NEGATIVE, OPEN_FRACTION, POSITIVE, check_options, option


@dataclass(kw_only=True)
class CompareOptions:
    """comparison

    An arm is one optimizer in the comparison. The arm kfac-optimizer is KFACOptimizer, and the arm
    kfac is SGD with the KFAC preconditioner.
    """

    arms: tuple[str, ...] = option(
        tuple(name for name, arm in ARMS.items() if arm.compared_by_default),
        f"the built-in arms to run, of {', '.join(ARMS)}",
    )
    arm: tuple[str, ...] = option(
        (), '"name: flags" adds an arm, or fixes flags of a built-in one; may be repeated'
    )
    baselines: tuple[str, ...] = option(
        (), "arms whose final score is a target; by default sgd, or else the last arm"
    )
    seeds: int = option(1, "how many seeds to score; the search uses another", POSITIVE)
    budgets: tuple[float, ...] = option(
        (1.0,), "run lengths to try for each target, as shares of the recipe's length", POSITIVE
    )
    trials: int = option(
        0,
        "trials in which to tune each arm but kfac-optimizer; with 0 there is no verdict",
        NON_NEGATIVE,
    )
    search_flags: str = option("", 'recipe flags for the search alone, as "--max-steps 200"')
    search_holdout: float = option(
        0.1,
        "share of the training data that scores the search",
        OPEN_FRACTION,
    )
    refine: bool = option(
        False, "after the search, try a higher and a lower rate and decay at full size"
    )
    refine_flags: str = option("", "recipe flags for --refine alone")
    curve_points: int = option(8, "validations in each scored run", POSITIVE)
    timing_steps: int = option(
        50, "steps of each arm in the timing pass; 0 uses each run's own clock", NON_NEGATIVE
    )
    retime: bool = option(False, "resume, and repeat the timing pass, for when the machine is idle")
    confirm: bool = option(
        False, "run the first arm and the baseline to the target again, each by its own clock"
    )
    redraw: bool = option(False, "write the report and plots again, without training")

    def __post_init__(self) -> None:
        check_options(self)
        for name in set(self.arms) - set(ARMS):
            raise UsageError(
                f"--arms {name} is unknown: choose from {', '.join(ARMS)}, or use --arm"
            )
