"""Module hooks that copies, pickles and TorchScript do not see."""

from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from torch import nn
from torch.utils.hooks import RemovableHandle

_BEFORE = "_forward_pre_hooks", "_forward_pre_hooks_with_kwargs"
_AFTER = "_forward_hooks", "_forward_hooks_with_kwargs", "_forward_hooks_always_called"


class _Hook:
    def __init__(self, function: Callable[..., Any], arguments: int) -> None:
        self.function, self.arguments = function, arguments

    def __call__(self, *args: Any) -> Any:
        # While another thread puts the hook on or takes it off, torch may leave out the keywords.
        return self.function(*args) if len(args) == self.arguments else None


def _without_our_hooks(table: dict[int, Any], hooks: dict[int, Any]) -> OrderedDict[int, Any]:
    return OrderedDict(item for item in table.items() if not isinstance(hooks.get(item[0]), _Hook))


def _values_without_our_hooks(hooks: dict[int, Any]) -> Any:
    return _without_our_hooks(hooks, hooks).values()


def _new_key() -> int:
    """A key that no hook of anyone else's will get."""
    return int(RemovableHandle(OrderedDict()).id)


def _reduce_without_our_hooks(table: dict[int, Any], hooks: dict[int, Any], protocol: int) -> Any:
    return _without_our_hooks(table, hooks).__reduce_ex__(protocol)


class _Entry(NamedTuple):
    module: nn.Module
    # The same key and hook serve every time, so a compiled graph's guards pass again.
    key: int
    hook: _Hook
    # The names of the module's dictionary of hooks, and of those that hold this hook's flags.
    tables: tuple[str, ...]


class HiddenHooks:
    """Hooks that can be put on and taken off often, and run only when the module is called.

    A module call iterates over the `items()` of its hook dictionaries. TorchScript reads their
    `values()`, and copying or pickling calls their `__reduce_ex__`. We override those last two
    methods on each dictionary, so that they leave our hooks out.
    """

    def __init__(self) -> None:
        self._entries: list[_Entry] = []
        self._installed: list[tuple[int, list[Any]]] = []

    def before(self, module: nn.Module, function: Callable[..., None]) -> None:
        self._entries.append(_Entry(module, _new_key(), _Hook(function, 3), _BEFORE))

    def after(self, module: nn.Module, function: Callable[..., Any]) -> None:
        """Add a forward hook that runs before the others, even if the module raises."""
        self._entries.append(_Entry(module, _new_key(), _Hook(function, 4), _AFTER))

    @property
    def are_installed(self) -> bool:
        return bool(self._installed)

    def install(self) -> None:
        if self._installed:
            return
        for module, key, hook, names in self._entries:
            hooks, *flags = tables = [getattr(module, name) for name in names]
            # Older compilers read hooks in the order of insertion, and miss a `move_to_end`.
            later = [(k, hooks.pop(k)) for k in list(hooks)] if names is _AFTER else []
            hooks.update([(key, hook), *later])
            for table in flags:
                table[key] = True
            hooks.values = partial(_values_without_our_hooks, hooks)
            for table in tables:
                table.__reduce_ex__ = partial(_reduce_without_our_hooks, table, hooks)
            self._installed.append((key, tables))

    def remove(self) -> None:
        while self._installed:
            key, tables = self._installed.pop()
            for table in tables:
                table.pop(key, None)
            if not (tables[0] and any(isinstance(hook, _Hook) for _, hook in tables[0].items())):
                for table in tables:
                    vars(table).clear()
