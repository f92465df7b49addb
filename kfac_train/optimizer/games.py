"""Whether a model is trained against another one, as the two nets of a GAN are.

A *discriminator* shows two signs. It throws away the gradient of a pass that went through it into
weights that are not its own, and its own loss raises the outputs of one set of examples and lowers
those of another. An actor's critic shows only the first, and a reward model only the second. The
weights that such a pass reached are a *generator's*, unless they mostly follow another loss.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from kfac_train.curvature.capture.direct_gradients import Trail
from kfac_train.curvature.capture.readings import Reading
from kfac_train.curvature.shards import is_sharded

# A discriminator's contrast is about 1. Chance hardly ever gives the first number to as many signs
# as the second.
MIN_CONTRAST, MIN_SIGNS = 0.75, 16
# Fewer signs than this often agree by chance.
MIN_SET = 4
# A discriminator changes the norm of the gradient at its generator's output by over this share.
MIN_INFLUENCE = 0.1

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
    calls = [own.flatten().sign().float() for own in samples]
    halves = [half for own in calls for half in own.chunk(1 + (len(own) >= 2 * MIN_SET))]
    halves = [half * (len(half) >= MIN_SET) for half in halves]
    leads = torch.stack([half.sum() for half in halves])
    signs = torch.cat(halves).count_nonzero().clamp_min(MIN_SIGNS)
    return (leads.abs().sum() - leads.sum().abs()) / signs


class _Reach(NamedTuple):
    """Where a pass went after it left the model."""

    weights: list[Tensor]
    # The direct parts that other losses added on its way to those weights.
    additions: list[Tensor]

    def has_influence(self, device: torch.device) -> Tensor | bool:
        """A light adversarial term beside a reconstruction loss does not make a game."""
        if not self.additions:
            return True
        added, _, _, whole = torch.stack([own.to(device).float() for own in self.additions], 1)
        return ((added - whole).abs() > MIN_INFLUENCE * whole).all()


class Opponents:
    """Finds the other optimizers' weights that a step's thrown-away passes have reached."""

    def __init__(self, model: nn.Module, own: Collection[Tensor]) -> None:
        self._own = own
        modules = [
            module for module in model.modules() if any(p in own for p in module.parameters())
        ]
        self._own_sources = set(map(id, (*modules, *own)))
        # A pass goes through gathered copies of sharded weights, which would seem to be another's.
        self._can_tell = not any(map(is_sharded, own))
        self._take_findings()  # They were meant for an earlier optimizer.
        self.restart()

    def restart(self) -> None:
        # Of the latest whole pass and the latest partial one, with the number of our earliest call.
        self._trails: dict[bool, tuple[Trail, int]] = {}
        self._reach = _Reach([], [])

    def note(self, reading: Reading) -> None:
        node, latest = torch._C._current_autograd_node(), self._trails.get(reading.is_whole_pass)
        trail = reading.trail or (latest and latest[0])
        if self._can_tell and trail and node is not None and reading.source in self._own_sources:
            self._trails[reading.is_whole_pass] = trail, node._sequence_nr()

    def note_thrown_away(self) -> None:
        """The passes so far are no part of the step's gradient."""
        trails, self._trails = self._trails.values(), {}
        for (weights, parts), first_call in trails:
            if uses := [(number, own) for number, own in weights if own not in self._own]:
                last_use = max(number for number, _ in uses)
                additions = [own for number, own in parts if last_use <= number < first_call]
                self._reach = _Reach([own for _, own in uses], additions)

    def roles(self, readings: Iterable[Reading], device: torch.device) -> Tensor:
        """The fields of `Roles`, as one vector. A discriminator also tells its generator."""
        roles, samples = torch.zeros(len(Roles._fields), device=device), defaultdict(list)
        is_generator, is_discriminator = Roles(*roles)
        for finding in self._take_findings():
            is_generator.clamp_min_(finding.to(device))
        for reading in readings if self._reach.weights else ():
            if reading.sample is not None:
                samples[reading.source].append(reading.sample.to(device))
        if samples:
            contrasts = torch.stack(list(map(contrast, samples.values())))
            is_discriminator.copy_(contrasts.amax() > MIN_CONTRAST)
            finding = is_discriminator * self._reach.has_influence(device)
            for weight in self._reach.weights:  # A generator may have several discriminators.
                _findings.setdefault(weight, {})[id(self)] = finding
        return roles

    def _take_findings(self) -> set[Tensor]:
        weights = [weight for weight in _findings if weight in self._own]
        return {finding for weight in weights for finding in _findings.pop(weight).values()}
