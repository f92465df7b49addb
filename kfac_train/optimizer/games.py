"""Whether a model is trained against another one, as the two nets of a GAN are.

A *discriminator* shows two signs. It throws away the gradient of a pass that went through it into
weights that are not its own, and its own loss raises the outputs of one set of examples and lowers
those of another. An actor's critic shows only the first, and a reward model only the second. The
weights that such a pass reached are the generator's.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from kfac_train.curvature.capture.graphs import nodes_before
from kfac_train.curvature.capture.readings import Reading

# A discriminator's contrast is about 1. Chance hardly ever gives the first number to as many signs
# as the second.
MIN_CONTRAST, MIN_SIGNS = 0.75, 16

# A generator's optimizer cannot see the discriminator, whose optimizer leaves its finding here.
_findings = WeakIdKeyDictionary()


class Roles(NamedTuple):
    """Each is above 0 if the model has been found to play it."""

    generator: Tensor
    discriminator: Tensor


def contrast(samples: Iterable[Tensor]) -> Tensor:
    """How cleanly the gradients at one layer's calls fall into a rising and a falling set.

    Real and generated examples come in separate calls or one after the other, so each half of a
    call joins the set of its commoner sign.
    """
    halves = [half for own in samples for half in own.flatten().sign().float().chunk(2)]
    leads = torch.stack([half.sum() for half in halves])
    signs = torch.cat(halves).count_nonzero().clamp_min(MIN_SIGNS)
    return (leads.abs().sum() - leads.sum().abs()) / signs


class Opponents:
    """Finds the other optimizers' weights that a step's thrown-away passes have reached."""

    def __init__(self, own: Collection[Tensor]) -> None:
        self._own = own
        self._take_findings()  # They were meant for an earlier optimizer.
        self.restart()

    def restart(self) -> None:
        # The autograd node at the output, in the latest whole pass and in the latest partial one.
        self._nodes: dict[bool, Any] = {}
        self._reached: list[Tensor] = []

    def note_pass(self, is_whole: bool) -> None:
        if (node := torch._C._current_autograd_node()) is not None:
            self._nodes[is_whole] = node

    def note_thrown_away(self) -> None:
        """The passes so far are no part of the step's gradient."""
        nodes, self._nodes = nodes_before(self._nodes.values()), {}
        leaves = (getattr(node, "variable", None) for node in nodes)
        weights = [own for own in leaves if isinstance(own, torch.nn.Parameter)]
        self._reached = [own for own in weights if own not in self._own] or self._reached

    def roles(self, readings: Iterable[Reading], device: torch.device) -> Tensor:
        """The fields of `Roles`, as one vector. A discriminator also tells its generator."""
        roles, samples = torch.zeros(len(Roles._fields), device=device), defaultdict(list)
        is_generator, is_discriminator = Roles(*roles)
        for finding in self._take_findings():
            is_generator.clamp_min_(finding.to(device))
        for reading in readings if self._reached else ():
            if reading.sample is not None:
                samples[reading.source].append(reading.sample.to(device))
        if samples:
            contrasts = torch.stack(list(map(contrast, samples.values())))
            is_discriminator.copy_(contrasts.amax() > MIN_CONTRAST)
            for weight in self._reached:  # A generator may have several discriminators.
                _findings.setdefault(weight, {})[id(self)] = is_discriminator
        return roles

    def _take_findings(self) -> set[Tensor]:
        weights = [weight for weight in _findings if weight in self._own]
        return {finding for weight in weights for finding in _findings.pop(weight).values()}
