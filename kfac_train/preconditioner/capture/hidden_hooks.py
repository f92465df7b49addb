"""Module hooks that copies, pickles and TorchScript do not see."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from torch import nn


class _Hook:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def __call__(self, *args: Any) -> Any:
        return self.function(*args)


def _users_hooks(hooks: dict[int, Any]) -> OrderedDict[int, Any]:
    return OrderedDict(item for item in hooks.items() if not isinstance(item[1], _Hook))


class HiddenHooks:
    """Calling a module walks its hooks' `items()`. TorchScript reads `values()`, and copying
    asks for `__reduce_ex__`: on each dictionary that we join, those two leave our hooks out.
    """

    def __init__(self) -> None:
        self._handles: list[tuple[Any, Any]] = []

    def before(self, module: nn.Module, function: Callable[..., None]) -> None:
        handle = module.register_forward_pre_hook(_Hook(function), with_kwargs=True)
        self._hide(module._forward_pre_hooks, handle)

    def after(self, module: nn.Module, function: Callable[..., Any]) -> None:
        """It comes before other hooks, and is called even if the module raises."""
        handle = module.register_forward_hook(
            _Hook(function), with_kwargs=True, prepend=True, always_call=True
        )
        self._hide(module._forward_hooks, handle)

    def _hide(self, hooks: Any, handle: Any) -> None:
        hooks.values = lambda: _users_hooks(hooks).values()
        hooks.__reduce_ex__ = lambda protocol: _users_hooks(hooks).__reduce_ex__(protocol)
        self._handles.append((hooks, handle))

    def remove(self) -> None:
        while self._handles:
            hooks, handle = self._handles.pop()
            handle.remove()
            if len(_users_hooks(hooks)) == len(hooks):
                vars(hooks).clear()
