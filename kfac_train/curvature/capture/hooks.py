"""One optimizer's or preconditioner's share of a model's hooks."""

from collections.abc import Callable, Collection

from torch import nn

from kfac_train.curvature.capture.model_hooks import TapSite, hooks_of
from kfac_train.curvature.capture.readings import Reading
from kfac_train.curvature.capture.recorder import Recorder
from kfac_train.curvature.layers.discovery import Coverage
from kfac_train.curvature.layers.layer import Layer


class Capture:
    """Taps the layers that are wanted. If none is, the model has none of its hooks."""

    def __init__(self, model: nn.Module, coverage: Coverage, recorder: Recorder) -> None:
        self.recorder = recorder
        # If it is set, it gets the readings of the model's output while all layers are wanted.
        self.on_output: Callable[[Reading], None] | None = None
        self._hooks = hooks = hooks_of(model, coverage)
        self.parallel_wrappers = hooks.parallel_wrappers
        # For the first layer of each site: the site, and the list that it joins when it is wanted.
        self._sites: dict[Layer, list[tuple[TapSite, list[TapSite]]]] = {}
        self._joined: list[tuple[list, object]] = []
        places = [(layers, hooks.sites[module][0]) for module, layers in coverage.called.items()]
        for attention, projections in coverage.attentions.items():
            places += [([x], own) for x, own in zip(projections, hooks.sites[attention]) if x]
        for layers, wanted in places:
            self._sites.setdefault(layers[0], []).append((TapSite(recorder, layers), wanted))

    def want(self, layers: Collection[Layer], *, are_all: bool) -> None:
        """Gather statistics for these layers from now on.

        `are_all` says that they are all the layers that the caller ever wants. Only then does
        compiled code gather, and only then are weights found by the functions that use them.
        """
        if not layers and not self._joined:
            return
        hooks, are_all = self._hooks, are_all and bool(layers)
        for members, member in self._joined:
            members.remove(member)
        self._joined = [(own, site) for x in layers for site, own in self._sites.get(x, ())]
        if self._joined or are_all:
            self._joined.append((hooks.recorders, self.recorder))
        if are_all and self.on_output:
            self._joined.append((hooks.outputs.listeners, self.on_output))
        for members, member in self._joined:
            members.append(member)
        hooks.uses.watch(self.recorder, layers if are_all else ())
        hooks.follow_recorders()

    def close(self) -> None:
        self.want((), are_all=False)
