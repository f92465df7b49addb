import contextlib
import functools
import hashlib
import http.server
import io
import json
import os
import pickle
import pty
import subprocess
import sys
import tarfile
import termios
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import torch
import torchvision
from PIL import Image
from processes import DIGITS, ROOT, free_port, python, start

from kfac_train.arms.registry import ARMS
from kfac_train.cifar import RECIPE
from kfac_train.data.cifar import CIFARS, load_cifar
from kfac_train.data.download import download
from kfac_train.data.examples import Request
from kfac_train.data.tensor_images import LabelledImages, Normalisation, TensorImages
from kfac_train.models.resnet import CifarResNet
from kfac_train.runtime.errors import UsageError

PIXELS = np.random.default_rng(0).integers(256, size=(12, 32, 32, 3), dtype=np.uint8)
LABELS = np.arange(12) % 10


def png(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def write_dataset(root, name, layout, packed=False):
    """Ten training images and two test images. Returns the last file written."""
    cifar = CIFARS[name]
    folder = root / ("plain_text" if layout == "parquet" else cifar.folders[layout == "binary"])
    folder.mkdir(parents=True)
    files = ["train", "test"] if layout == "parquet" else [*cifar.train_files, cifar.test_file]
    for file, rows in zip(files, [*np.array_split(np.arange(10), len(files) - 1), [10, 11]]):
        planes, labels = PIXELS[rows].transpose(0, 3, 1, 2).reshape(len(rows), -1), LABELS[rows]
        key = "label" if name == "cifar10" else "fine_label"
        if layout == "python":
            path = folder / file
            path.write_bytes(
                pickle.dumps({b"data": planes, f"{key}s".encode(): labels.tolist()}, 2)
            )
        elif layout == "binary":
            path, coarse = folder / f"{file}.bin", [0 * labels] * (name == "cifar100")
            path.write_bytes(np.column_stack([*coarse, labels, planes]).astype(np.uint8).tobytes())
        else:
            path = folder / f"{file}-00000-of-00001.parquet"
            images = [{"bytes": png(pixels), "path": None} for pixels in PIXELS[rows]]
            pyarrow.parquet.write_table(pyarrow.table({"img": images, key: labels}), path)
    if packed:
        path = root / f"{cifar.stem}-{layout}.tar.gz"
        with tarfile.open(path, "w:gz") as archive:
            archive.add(folder, folder.name)
        folder.rename(root / "elsewhere")
    return path


LAYOUTS = [
    ("python", False),
    ("python", True),
    ("binary", False),
    ("binary", True),
    ("parquet", False),
]


@pytest.mark.parametrize("name", CIFARS)
@pytest.mark.parametrize(("layout", "packed"), LAYOUTS)
def test_every_layout_reads_the_same_and_is_named_when_cut(tmp_path, name, layout, packed):
    last = write_dataset(tmp_path, name, layout, packed)
    train, test = load_cifar(name, tmp_path, False)
    assert np.array_equal(torch.cat([train.pixels, test.pixels]), PIXELS)
    assert (train.labels.tolist(), test.labels.tolist()) == (list(range(10)), [0, 1])
    load_cifar.cache_clear()
    last.write_bytes(last.read_bytes()[: last.stat().st_size * 2 // 5])
    with pytest.raises(UsageError, match=last.name):
        load_cifar(name, tmp_path, False)


def test_a_pickle_cannot_run_code(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, ("made",)

    write_dataset(tmp_path, "cifar10", "python").write_bytes(pickle.dumps(MakesFolder()))
    with pytest.raises(UsageError, match="test_batch.*refused"):
        load_cifar("cifar10", tmp_path, False)
    assert not Path("made").exists()


@pytest.fixture
def server(tmp_path):
    requests = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *args):
            requests.append(self.path)

    archive = write_dataset(tmp_path / "served", "cifar10", "python", packed=True)
    handler = functools.partial(Handler, directory=archive.parent)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as running:
        threading.Thread(target=running.serve_forever).start()
        url = f"http://127.0.0.1:{running.server_port}/{archive.name}"
        yield url, hashlib.md5(archive.read_bytes()).hexdigest(), requests
        running.shutdown()


def test_downloading(server, monkeypatch, tmp_path):
    url, md5, requests = server
    target = tmp_path / "data/archive"
    for bad_url, bad_md5 in (
        (url, "0"),
        (url + "x", md5),
        (url.replace("http:", "https:"), md5),  # Must not fall back to plain HTTP.
        (f"http://127.0.0.1:{free_port()}/", md5),
    ):
        with pytest.raises(UsageError, match="--data-dir.*--dataset digits"):
            download(bad_url, bad_md5, target)
        assert not list(target.parent.glob("*archive"))
    requests.clear()
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda _: download(url, md5, target), range(3)))
    assert len(requests) == 1

    monkeypatch.setattr(torchvision.datasets.CIFAR10, "url", url)
    monkeypatch.setattr(torchvision.datasets.CIFAR10, "tgz_md5", md5)
    assert RECIPE.run(["--model", "resnet8", "--max-steps", "1"])["val_examples"] == 2


def test_augmentation_shifts_and_flips_each_image_by_its_own_draw():
    images = LabelledImages(torch.from_numpy(PIXELS), torch.from_numpy(LABELS))
    unscaled = Normalisation((0, 0, 0), (1 / 255,) * 3)
    data = TensorImages(images, unscaled, torch.device("cpu"), max_shift=2, flip=True)
    batch, _ = data.load(Request(list(range(12)), seed=5))
    assert batch.is_contiguous(memory_format=torch.channels_last)
    assert torch.equal(data.load(Request([7, 2], seed=5))[0], batch[[7, 2]])
    found = set()
    for image, original in zip(batch.permute(0, 2, 3, 1).round().numpy(), PIXELS):
        padded = np.pad(original, ((2, 2), (2, 2), (0, 0)), mode="edge")
        [draw] = [
            (down, right, way)
            for down in range(5)
            for right in range(5)
            for way in (1, -1)
            if np.array_equal(image, padded[down : down + 32, right : right + 32][:, ::way])
        ]
        found.add(draw)
    assert len(found) > 8


@pytest.mark.parametrize(
    ("depth", "millions"), [(20, 0.27), (32, 0.46), (44, 0.66), (56, 0.85), (110, 1.73)]
)
def test_resnets_have_the_papers_sizes(depth, millions):
    assert round(sum(p.numel() for p in CifarResNet(depth).parameters()) / 1e6, 2) == millions


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--dataset cifar10 --no-download", "--data-dir"),
        ("--model resnet9", "--model.*resnet20"),
        ("--model nowhere:net", "--model nowhere:net"),
        ("--model toys:mlp", "--model.*3x8x8"),
        ("--criterion hinge", "--criterion.*cross_entropy"),
        ("--kfac-damping -1", "--kfac-damping must be a positive"),
        ("--kfac-damping 1 --kfac-relative-damping 1", "--kfac-damping or --kfac-relative-damping"),
        ("--kfac-skip-layers .", "--kfac-skip-layers"),
        ("--batch-size 0", "--batch-size"),
        ("--base-lr nan", "--base-lr"),
        ("--label-smoothing 2", "--label-smoothing"),
        ("--device cuda:99", "--device"),
        ("--log-dir a-file/run", "--log-dir"),
        ("--resume a-file", "--resume.*a-file"),
        ("--eval-only", "--eval-only"),
        ("--epoch 3", "--epoch"),
    ],
)
def test_a_mistake_names_its_flag(flags, words):
    Path("a-file").touch()
    with pytest.raises(UsageError, match=words):
        RECIPE.run([*DIGITS, *flags.split()])


def test_a_failed_command_is_short_and_has_no_traceback():
    flags = ["--kfac-update-freq", 0, "--base-lr", 1e9]
    _, errors = python("-m", "kfac_train.cifar", *DIGITS, *flags, status=1)
    assert "diverged" in errors.splitlines()[-1] and "Traceback" not in errors


def test_a_terminal_gets_a_bar_and_a_summary():
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 160))
    command = [
        sys.executable,
        "-m",
        "kfac_train.cifar",
        *DIGITS,
        "--epochs",
        "2",
        "--log-dir",
        "run",
    ]
    process = subprocess.Popen(
        command, stdout=theirs, stderr=theirs, env=os.environ | {"PYTHONPATH": str(ROOT)}
    )
    os.close(theirs)
    screen = b""
    with contextlib.suppress(OSError):  # How Linux says that the other end has closed.
        while chunk := os.read(ours, 4096):
            screen += chunk
    assert process.wait() == 0
    for words in (b"step/s, loss", b"accuracy", b"K-FAC covers", b"run/summary.json"):
        assert words in screen
    assert json.loads(Path("run/summary.json").read_text())["val_accuracy"] > 0.95


@pytest.mark.parametrize("flags", [{"model": "resnet8"}, {"dataset": "digits"}, {}])
@pytest.mark.parametrize("name", ARMS)
def test_each_arms_defaults_lie_inside_its_search(name, flags):
    options = RECIPE.resolve({**ARMS[name].flags, **flags}).options
    assert options.arm is ARMS[name]
    for setting, (low, high) in RECIPE.search_ranges(options).items():
        assert low <= getattr(options, setting) <= high, setting


def test_help_is_grouped_and_shows_defaults():
    text = " ".join(RECIPE.parser().format_help().split())
    for words in (
        "K-FAC:",
        "logs and checkpoints:",
        "(default: resnet20)",
        "(default: sgd+KFAC 0.",
    ):
        assert words in text


def test_a_model_and_a_criterion_of_ones_own(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    flags = "--model toys:Viewing --criterion custom_criterion:Focal --criterion-option gamma=1"
    assert (
        RECIPE.run([*DIGITS, *flags.split(), "--epochs", "2", "--log-dir", "run"])["val_accuracy"]
        > 0.5
    )
    assert json.loads(Path("run/config.json").read_text())["gamma"] == 1


@pytest.mark.parametrize("name", ["plain_loop", "preconditioner_loop", "custom_criterion"])
def test_examples(name):
    output, _ = python(ROOT / f"examples/{name}.py")
    assert float(output.split()[-1]) > 0.88


def test_a_run_outlives_the_reader_of_its_output():
    process = start("-m", "kfac_train.cifar", *DIGITS, "--max-steps", 2, "--log-dir", "run")
    process.stdout.close()
    assert process.stderr.read() == ""
    assert process.wait() == 0
    assert json.loads(Path("run/summary.json").read_text())["steps"] == 2
