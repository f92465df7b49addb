"""The random choices that make one problem."""

import math
import random
from typing import TypeVar

T = TypeVar("T")


class Dice:
    """It keeps each choice under its name, so that a problem can be described."""

    def __init__(self, seed: int) -> None:
        self._random = random.Random(seed)
        self.choices: dict[str, object] = {}

    def pick(self, name: str, *options: T) -> T:
        """An option that is listed twice is twice as likely."""
        self.choices[name] = choice = self._random.choice(options)
        return choice

    def between(self, name: str, low: float, high: float) -> float:
        """Evenly in the logarithm, to two digits."""
        value = math.exp(self._random.uniform(math.log(low), math.log(high)))
        self.choices[name] = choice = float(f"{value:.2g}")
        return choice

    def __str__(self) -> str:
        chosen = {name: value for name, value in self.choices.items() if value}
        return ", ".join(name if x is True else f"{name} {x}" for name, x in chosen.items())
