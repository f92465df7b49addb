"""Fetching an archive once per folder.

torchvision's own downloader has no timeout, and retries over plain HTTP after a certificate error.
"""

import hashlib
import http.client
import urllib.request
from pathlib import Path

from filelock import FileLock
from tqdm import tqdm

from kfac_train.runtime.errors import UsageError, first_line
from kfac_train.runtime.files import atomic_write

TIMEOUT_SECONDS = 15


def download(url: str, md5: str, path: Path) -> None:
    """Leave a whole, checked file at `path`, or nothing. Other processes wait for the first."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_name(f".{path.name}.lock")):
            if not path.exists():
                _fetch(url, md5, path)
    except (OSError, http.client.HTTPException) as error:
        raise UsageError(
            f"could not download {url} to {path.parent}: {first_line(error)}. Put the archive "
            "there yourself, point --data-dir at a copy, or use --dataset digits, which needs no "
            "network"
        ) from None


def _fetch(url: str, md5: str, path: Path) -> None:
    digest = hashlib.md5(usedforsecurity=False)
    with (
        urllib.request.urlopen(url, timeout=TIMEOUT_SECONDS) as response,
        atomic_write(path) as file,
        tqdm(total=response.length, desc=path.name, unit="B", unit_scale=True, disable=None) as bar,
    ):
        while chunk := response.read(1 << 16):
            file.write(chunk)
            digest.update(chunk)
            bar.update(len(chunk))
        if digest.hexdigest() != md5:
            raise OSError("the file arrived truncated or damaged")
