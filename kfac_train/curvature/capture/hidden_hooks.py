"""Module hooks that copies, pickles and TorchScript do not see."""

from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn


class _Hook:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def __call__(self, *args: Any) -> Any:
        return self.function(*args)


def _without_our_hooks(table: dict[int, Any], hooks: dict[int, Any]) -> OrderedDict[int, Any]:
    return OrderedDict(item for item in table.items() if not isinstance(hooks.get(item[0]), _Hook))


def _reduce_without_our_hooks(table: dict[int, Any], hooks: dict[int, Any], protocol: int) -> Any:
    return _without_our_hooks(table, hooks).__reduce_ex__(protocol)


class HiddenHooks:
    """Registers hooks that run only when the module itself is called.

    A module call iterates over the `items()` of its hook dictionaries. TorchScript reads their
    `values()`, and copying or pickling calls their `__reduce_ex__`. We override those last two
    methods on each dictionary, so that they leave our hooks out.
    """

    def __init__(self) -> None:
        self._handles: list[tuple[Any, Any]] = []

    def before(self, module: nn.Module, function: Callable[..., None]) -> None:
        handle = module.register_forward_pre_hook(_Hook(function), with_kwargs=True)
        self._hide(handle, module._forward_pre_hooks, module._forward_pre_hooks_with_kwargs)

    def after(self, module: nn.Module, function: Callable[..., Any]) -> None:
        """Add a forward hook that runs before the others, even if the module raises."""
        handle = module.register_forward_hook(
            _Hook(function), with_kwargs=True, prepend=True, always_call=True
        )
        # Older compilers read the hooks in the order of insertion, so we make that the true order.
        in_order = list(module._forward_hooks.items())
        module._forward_hooks.clear()
        module._forward_hooks.update(in_order)
        flags = module._forward_hooks_with_kwargs, module._forward_hooks_always_called
        self._hide(handle, module._forward_hooks, *flags)

    def _hide(self, handle: Any, hooks: Any, *flags: Any) -> None:
        hooks.values = lambda: _without_our_hooks(hooks, hooks).values()
        for table in (hooks, *flags):
            table.__reduce_ex__ = partial(_reduce_without_our_hooks, table, hooks)
        self._handles.append((handle, [hooks, *flags]))

    def remove(self) -> None:
        while self._handles:
            handle, tables = self._handles.pop()
            handle.remove()
            if not any(isinstance(hook, _Hook) for _, hook in tables[0].items()):
                for table in tables:
                    vars(table).clear()
