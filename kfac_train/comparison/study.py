"""What `race` and `compare` both do: tune each arm, score it, and bracket each target."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from kfac_train.comparison import search, targets
from kfac_train.comparison.outcome import ArmResult, Outcome, RunResult
from kfac_train.comparison.search import Search, Settings, Space
from kfac_train.runtime import console

# Scored runs have the seeds from 1 up.
SEARCH_SEED = 0
MAX_RETREATS = 3
# Rates that are multiplied by this train nothing.
IDLE = 1e-9
# A score that is worse than the untrained model's by this share of it is no accident.
CLEAR_HARM = 0.1

# It is given the arm, its settings, the steps, the seed and a label for the console.
TrainArm = Callable[[ArmResult, Settings, int, int, str], RunResult]


@dataclass
class Study:
    """It fills in `outcome`. Budgets are lengths of run, as shares of an arm's full length."""

    outcome: Outcome
    spaces: Mapping[str, Space]
    train: TrainArm
    trials: int
    seeds: int
    budgets: Sequence[float]

    def planned_runs(self) -> tuple[int, float]:
        """Trials, and scored runs in full lengths. How many of those are needed is a guess."""
        searched = sum(bool(space.start) for space in self.spaces.values())
        lengths = len({*self.budgets, 1.0}) ** 0.6
        return searched * self.trials, len(self.spaces) * self.seeds * lengths

    def tune(self) -> None:
        for arm in self.outcome.arms:
            arm.settings = self.spaces[arm.name].start
            if arm.settings and self.trials:
                self._search(arm)

    def _search(self, arm: ArmResult) -> None:
        def score(settings: Settings, label: str) -> float | None:
            return self.train(arm, settings, arm.full_steps, SEARCH_SEED, label).score

        Search(arm, self.spaces[arm.name], self.outcome.higher_is_better, score).run(self.trials)

    def score(self) -> None:
        outcome = self.outcome
        # The arms take turns, so that a change in the machine's load reaches all their clocks.
        for seed in range(1, self.seeds + 1):
            for arm in outcome.arms:
                arm.runs.append(self._scored_run(arm, arm.full_steps, seed))
        for arm in outcome.arms:
            self._retreat_from_divergence(arm)
        if self._prefers_not_to_train(baseline := outcome.arm(outcome.baselines[0])):
            better = "higher" if outcome.higher_is_better else "lower"
            outcome.mistake = (
                f"{baseline.name}'s search prefers not to train, which is likely a mistake. A "
                f"{better} {outcome.metric} was taken to be better: if that is wrong, set "
                f"higher_is_better={not outcome.higher_is_better}. Otherwise check that training "
                "can improve it in this many steps."
            )
            console.warn(outcome.mistake)
            return
        for arm in outcome.arms:
            targets.run_budgets(outcome, arm, self.budgets, self._scores_at)

    def _scored_run(self, arm: ArmResult, steps: int, seed: int) -> RunResult:
        return self.train(arm, arm.settings, steps, seed, f"{arm.name}, {steps} steps, seed {seed}")

    def _scores_at(self, arm: ArmResult, share: float) -> list[float | None]:
        steps = max(1, round(share * arm.full_steps))
        if not arm.runs_of(steps):
            arm.runs += [self._scored_run(arm, steps, seed) for seed in range(1, self.seeds + 1)]
        return [run.score for run in arm.runs_of(steps)]

    def _retreat_from_divergence(self, arm: ArmResult) -> None:
        """The best rate on one seed can be too high on another, and anyone would then lower it."""
        if "lr" not in arm.settings or all(trial.score is None for trial in arm.trials):
            return
        for _ in range(MAX_RETREATS):
            if targets.mean_score(arm.runs) is not None:
                return
            self.outcome.notes.append(
                f"{arm.name} diverged on a new seed at lr {arm.settings['lr']:g}, so it was scored "
                "again at half that rate."
            )
            arm.settings = search.moved(arm.settings, search.rates_in(arm.settings), 0.5)
            arm.runs.clear()
            self._scores_at(arm, 1.0)

    def _prefers_not_to_train(self, arm: ArmResult) -> bool:
        """A score that is read the wrong way round leads to an idle rate, or to a ruinous one."""
        trials = [trial for trial in arm.trials if trial.stage == "search"]
        if "lr" not in arm.settings or all(trial.score is None for trial in trials):
            return False
        start, sign = trials[0].settings, 1 if self.outcome.higher_is_better else -1
        rates = search.rates_in(start)

        def untrained(seed: int) -> float | None:
            label = f"no training, seed {seed}"
            return self.train(
                arm, search.moved(start, rates, IDLE), arm.full_steps, seed, label
            ).score

        if (before := untrained(SEARCH_SEED)) is None:
            return False
        gains = [(t.settings, sign * (t.score - before)) for t in trials if t.score is not None]
        best, best_gain = max(gains, key=lambda pair: pair[1])
        # Short steps down the gradient do a sound score no harm.
        if any(
            gain < -CLEAR_HARM * abs(before)
            for settings, gain in gains
            if settings["lr"] < best["lr"] / 3
            if all(settings[name] == start[name] for name in start if name not in rates)
        ):
            return True
        if best_gain > max(0.0, *(-gain for _, gain in gains)):
            return False
        # The gain is small, and may be the search's luck. A true one shows on new seeds too.
        pairs = ((run.score, untrained(run.seed)) for run in arm.runs)
        return any(a is not None and b is not None and sign * (a - b) <= 0 for a, b in pairs)
