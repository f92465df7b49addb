"""Digests of the code and the variables that a user's function can reach in memory.

A notebook has no source file to hash, and a script's file does not show the values that it was
started with. So the function itself is followed, through its globals and its closure.
"""

import copyreg
import hashlib
import pickle
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch

UNREADABLE = "unreadable"
Variables = Iterator[tuple[str, object]]


class _Digester(pickle.Pickler):
    """Pickles a value into a hash, with a stand-in for whatever would differ between processes.

    Arrays go into a hash of their own, so that the data in a loader is still checked when
    training changes the loader's other state.
    """

    def __init__(self, is_users: Callable[[str], bool]) -> None:
        self.rest = hashlib.sha256()
        self.arrays: Any = None
        self.definitions: list[FunctionType | type] = []
        self._is_users = is_users
        super().__init__(SimpleNamespace(write=self.rest.update), protocol=4)

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            dense = value.detach().cpu().to_dense().resolve_conj().contiguous()
            self._add_array(dense.flatten().view(torch.uint8).numpy())
            return f"{value.dtype} {tuple(value.shape)} {value.requires_grad}"
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            self._add_array(np.ascontiguousarray(value).reshape(-1).view(np.uint8))
            return f"{value.dtype} {value.shape}"
        if isinstance(value, CodeType):
            return value.co_code, value.co_consts, value.co_names, value.co_varnames
        if isinstance(value, set | frozenset):
            return sorted(map(repr, value))
        if isinstance(value, ModuleType):
            return value.__name__
        if isinstance(value, property):
            return value.fget, value.fset
        if isinstance(value, staticmethod | classmethod):
            return (value.__func__,)
        if isinstance(value, FunctionType | type):
            home = value.__module__ if isinstance(value, type) else _home(value)
            if self._is_users(home):
                self.definitions.append(value)
                return value.__qualname__
            if "__wrapped__" not in vars(value):
                return f"{home}.{value.__qualname__}"
        if callable(value) and "__wrapped__" in getattr(value, "__dict__", ()):
            return (value.__wrapped__,)  # A library's decorator, such as `torch.no_grad()`.
        return None

    def reducer_override(self, value: Any) -> Any:
        if type(value) in copyreg.dispatch_table:
            return NotImplemented
        try:
            reduced = value.__reduce_ex__(4)
        except (TypeError, RuntimeError, NotImplementedError, pickle.PicklingError):
            reduced = type(value).__qualname__  # A lock, an open file or a generator.
        return (str, (reduced,)) if isinstance(reduced, str) else reduced

    def _add_array(self, array: Any) -> None:
        self.arrays = self.arrays or hashlib.sha256()
        self.arrays.update(array)


def _home(function: FunctionType) -> str:
    """The module that holds its code. A decorator copies `__module__` from what it wraps."""
    return str(function.__globals__.get("__name__", "__main__"))


def _names_in(code: CodeType) -> list[str]:
    inner = [name for c in code.co_consts if isinstance(c, CodeType) for name in _names_in(c)]
    return list(dict.fromkeys([*code.co_names, *inner]))


def _variables(definition: FunctionType | type, is_users: Callable[[str], bool]) -> Variables:
    title = definition.__qualname__
    if isinstance(definition, type):
        yield f"the bases of {title}", definition.__bases__
        for name, value in vars(definition).items():
            if isinstance(value, FunctionType) or not name.startswith("__"):
                yield f"{title}.{name}", value
        return
    code = definition.__code__
    yield f"the code of {title}", code
    yield f"the defaults of {title}", (definition.__defaults__, definition.__kwdefaults__)
    names = _names_in(code)
    found = {name: definition.__globals__[name] for name in names if name in definition.__globals__}
    for name, cell in zip(code.co_freevars, definition.__closure__ or ()):
        try:
            found[name] = cell.cell_contents
        except ValueError:  # The variable has not been assigned yet.
            continue
    for name, value in found.items():
        yield name, value
        if isinstance(value, ModuleType) and is_users(value.__name__):
            yield from ((f"{name}.{n}", vars(value)[n]) for n in names if n in vars(value))


def digest_reachable(
    roots: Mapping[str, object], is_users: Callable[[str], bool]
) -> dict[str, str]:
    """A digest for each root, and for each function, class and variable that it leads to.

    Only definitions in the modules that `is_users` accepts are followed.
    """
    digests: dict[str, str] = {}
    waiting = deque(roots.items())
    followed: set[int] = set()
    visited: dict[tuple[str, int], object] = {}
    while waiting:
        name, value = waiting.popleft()
        if (name, id(value)) in visited:
            continue
        visited[name, id(value)] = value  # Holding the value keeps its id from being used again.
        while name in digests:
            name += "'"
        digester = _Digester(is_users)
        try:
            digester.dump(value)
        except Exception:  # Pickling runs arbitrary code of the value's class.
            digests[name] = UNREADABLE
            continue
        digests[name] = digester.rest.hexdigest()[:12]
        if digester.arrays:
            digests[f"the data in {name}"] = digester.arrays.hexdigest()[:12]
        for definition in digester.definitions:
            if id(definition) not in followed:
                followed.add(id(definition))
                waiting.extend(_variables(definition, is_users))
    return digests
