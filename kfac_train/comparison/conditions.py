"""What a score depends on besides its settings: the data, our code and the user's code."""

import functools
import hashlib
import importlib.metadata
import importlib.util
import os
import site
import sys
import sysconfig
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import kfac_train
from kfac_train.comparison.opened_files import OpenedFiles, stamp
from kfac_train.comparison.reachable import UNREADABLE, digest_reachable
from kfac_train.training import fingerprints

# The libraries that supply models and optimizers. They are known by their versions.
LIBRARIES = (
    "torch",
    "torchvision",
    "transformers",
    "timm",
    "peft",
    "pytorch_optimizer",
    "kfac_pytorch",
)
_INSTALLED = tuple(
    folder + os.sep
    for folder in (
        sysconfig.get_path("stdlib"),
        site.getusersitepackages(),
        *site.getsitepackages(),
    )
)


@functools.cache
def library_code() -> dict[str, str]:
    """It is read once, because a later edit does not reach the code that this process runs."""
    root, digest = Path(kfac_train.__file__).parent, hashlib.sha256()
    for path in sorted(root.rglob("*.py")):
        digest.update(path.relative_to(root).as_posix().encode() + path.read_bytes())
    found = {"the code of kfac_train": digest.hexdigest()[:12]}
    for name in LIBRARIES:
        try:
            found[f"the version of {name}"] = importlib.metadata.version(name).partition("+")[0]
        except importlib.metadata.PackageNotFoundError:
            continue
    return found


def _source_file(module: str) -> str:
    """The module's file, or an empty string if it has none."""
    if module in sys.modules:
        path = getattr(sys.modules[module], "__dict__", {}).get("__file__")
    else:
        try:
            path = getattr(importlib.util.find_spec(module), "origin", None)
        except (ImportError, ValueError):
            path = None
    return path if isinstance(path, str) else ""


class Conditions:
    """The conditions of an arm's runs as they are today.

    Args:
        data: Fingerprints of the data and the starting weights.
        user_code: The user's functions and classes that the runs call, by name.
        files: The files that those runs have read, if they are watched.
    """

    def __init__(
        self,
        data: Mapping[str, Any],
        user_code: Mapping[str, object],
        files: OpenedFiles | None = None,
    ) -> None:
        self._opened = files or OpenedFiles()
        self._data = dict(data)
        self._roots = user_code
        modules = (str(getattr(root, "__module__", "")) for root in user_code.values())
        self._packages = {module.partition(".")[0] for module in modules}
        self._files: dict[str, str] = {}
        self._code = library_code() | digest_reachable(user_code, self._is_users)
        self._scratch: set[str] | None = None
        self._modules()  # Hash the files now, before they can be edited during a long run.

    def _is_users(self, module: str) -> bool:
        """Whether it is outside the installed libraries, or in a package that the user named."""
        package = module.partition(".")[0]
        if package in ("kfac_train", *LIBRARIES, *sys.stdlib_module_names):
            return False
        if package == "__main__" or package in self._packages:
            return True
        path = _source_file(module)
        return bool(path) and not path.startswith(_INSTALLED)

    def _file_digest(self, module: str) -> str:
        if module not in self._files:
            path = Path(_source_file(module))
            content = path.read_bytes() if path.is_file() else b""
            self._files[module] = hashlib.sha256(content).hexdigest()[:12]
        return self._files[module]

    def _modules(self) -> dict[str, str]:
        """The user's loaded modules. After a run, they include those that it imported itself.

        The main script is left out, so that an edit to its call of `race` keeps the scores.
        """
        names = [n for n in list(sys.modules) if n not in ("__main__", "__mp_main__")]
        return {n: self._file_digest(n) for n in names if self._roots and self._is_users(n)}

    def note_run(self) -> None:
        """Variables that training itself changes, such as a log of losses, are not its inputs."""
        if self._scratch is None:
            now = library_code() | digest_reachable(self._roots, self._is_users)
            self._scratch = {name for name, was in self._code.items() if now.get(name) != was}

    def record(self) -> dict[str, Any]:
        code = {name: d for name, d in self._code.items() if name not in (self._scratch or ())}
        return {
            "fingerprints": self._data,
            "code": code,
            "modules": self._modules(),
            "files": self._opened.stamps(),
        }

    def changes_since(self, record: Mapping[str, Any]) -> list[str]:
        """A few words on each difference from the conditions of a stored result."""
        if "code" not in record:
            return ["kfac_train was upgraded"]
        found = list(fingerprints.changes(record["fingerprints"], self._data).values())
        for name, digest in record["code"].items():
            if digest == UNREADABLE:
                found.append(f"{name} may have changed (it cannot be checked)")
            elif self._code.get(name) != digest:
                found.append(f"{name} changed")
        found += [f"{path} changed" for path, was in record["files"].items() if stamp(path) != was]
        modules = record["modules"].items()
        return found + [f"the module {n} changed" for n, d in modules if self._file_digest(n) != d]
