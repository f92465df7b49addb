import os
import shutil
import signal
import unicodedata
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from oracles import assert_same
from PIL import Image
from processes import ROOT, checkpoints, final_weights, finish, python, start, wait_for
from safetensors.torch import save_file

from kfac_train.data import image_files
from kfac_train.data.digits import load_digits
from kfac_train.imagenet import RECIPE
from kfac_train.models.resnet import CifarResNet
from kfac_train.runtime.errors import UsageError

CLASSES = ["café au lait", "one", "two"]
TINY = (
    "--model resnet8 --image-size 12 --batch-size 8 --device cpu --no-download --augmentation none"
)


def run(flags, train="train"):
    return RECIPE.run(f"--train-dir {train} {TINY} --workers 0 --max-steps 4 {flags}".split())


@pytest.fixture(autouse=True)
def folders():
    for name, (pixels, labels) in zip(("train", "val"), load_digits()):
        for label, title in enumerate(CLASSES):
            Path(name, title).mkdir(parents=True)
            for number, image in enumerate(pixels[labels == label][: 8 if name == "train" else 3]):
                Image.fromarray(image.numpy()).save(f"{name}/{title}/{number}.png")


def test_an_untidy_folder_trains_to_the_same_weights(capsys):
    for title in CLASSES:
        folder = Path("untidy", unicodedata.normalize("NFD", title))
        (folder / ".thumbnails").mkdir(parents=True)
        images = [Image.open(f"train/{title}/{number}.png") for number in range(8)]
        images[0].convert("L").save(folder / "0 grey.PNG")
        images[1].convert("RGBA").save(folder / "1 é.png")
        images[2].convert("CMYK").save(folder / "2.TIFF")
        images[3].convert("L").convert("P").save(folder / "3.gif")
        (exif := Image.Exif())[0x0112] = 6
        images[4].transpose(Image.Transpose.ROTATE_90).save(folder / "4.png", exif=exif)
        Image.fromarray(np.asarray(images[5].convert("L"), np.uint16) * 257).save(folder / "5.png")
        images[6].save(folder / "6.jpg", "PNG")
        images[7].save(folder / "7.bmp")
        images[7].save(folder / ".thumbnails/7.png")
        (folder / "8 cut.png").write_bytes((folder / "1 é.png").read_bytes()[:70])
        for junk in ("._0.png", "Thumbs.db", "notes.txt"):
            (folder / junk).write_text("junk")
    Path("untidy/.ipynb_checkpoints").mkdir()
    run("--val-dir val --log-dir tidy --augmentation trivial")
    run("--val-dir val --log-dir run --augmentation trivial --workers 2", "untidy")
    assert_same(final_weights("run"), final_weights("tidy"))
    errors = capsys.readouterr().err
    assert "8 cut.png" in errors and "3 unreadable" in errors


def test_an_image_found_damaged_in_training_is_named_and_counted(monkeypatch, capsys):
    monkeypatch.setattr(image_files, "DECODE_UP_TO", 0)
    for path in (Path("train/one/1.png"), Path("val/one/1.png")):
        path.write_bytes(path.read_bytes()[:60])
    assert run("--val-dir val")["val_ignored_targets"] == 1
    assert "train/one/1.png is unreadable" in capsys.readouterr().err


def test_folder_mistakes(monkeypatch):
    assert run("")["val_examples"] == 2
    for flags, words in (
        ("--val-dir val/one", "--val-dir.*layout"),
        ("--val-dir nowhere", "--val-dir nowhere"),
        ("--freeze decoder", "--freeze"),
        ("--model vgg99", "--model"),
        ("--weights missing.pt", "--weights missing.pt"),
        ("--weights train/one/0.png", "--weights"),
        ("--model resnet18 --weights V9", "IMAGENET1K_V1"),
    ):
        with pytest.raises(UsageError, match=words):
            run(flags)
    Path("val/two").rename("val/zebra")
    with pytest.raises(UsageError, match="zebra"):
        run("--val-dir val")
    monkeypatch.setattr(image_files, "MAX_PIXELS", 100)
    Image.new("RGB", (11, 10)).save("train/one/poster.png")
    with pytest.raises(UsageError, match="poster.png"):
        run("")


def test_labels_come_from_the_training_folder_and_the_example_predicts():
    shutil.rmtree(f"val/{CLASSES[0]}")
    assert run("--val-dir val --max-steps 60 --log-dir run")["val_accuracy"] > 0.8
    output, _ = python(ROOT / "examples/predict.py", "run/checkpoint-best.pt", "train/two/0.png")
    assert "train/two/0.png: two" in output


@pytest.mark.parametrize("file", ["weights.pt", "weights.safetensors"])
def test_fine_tuning_from_a_file_with_frozen_layers(file):
    weights = CifarResNet(8, num_classes=7).state_dict()
    (torch.save if file.endswith(".pt") else save_file)(weights, file)
    run(f"--weights {file} --freeze ^layer1 ^bn1 --log-dir run")
    tuned = final_weights("run")
    assert tuned["linear.weight"].shape == (3, 64)
    for name in weights.keys() - {"linear.weight", "linear.bias"}:
        assert torch.equal(tuned[name], weights[name]) == name.startswith(("layer1", "bn1"))
    with pytest.raises(UsageError, match="--weights.*do not fit"):
        run(f"--weights {file} --model resnet20")


def test_torchvision_weights_by_name_from_its_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    flags = (
        "--model squeezenet1_1 --weights DEFAULT --image-size 32 --freeze features --log-dir run"
    )
    with pytest.raises(UsageError, match="--no-download"):
        run(flags)
    Path("hub/checkpoints").mkdir(parents=True)
    weights = torchvision.models.squeezenet1_1().state_dict()
    torch.save(
        weights,
        "hub/checkpoints/" + Path(torchvision.models.SqueezeNet1_1_Weights.DEFAULT.url).name,
    )
    run(flags)
    assert torch.equal(final_weights("run")["features.0.weight"], weights["features.0.weight"])


def test_ctrl_c_reaches_loader_workers_too_and_the_run_resumes_exactly():
    flags = "--max-steps 45 --augmentation crop --val-freq 5"
    arguments = f"--train-dir train {TINY} {flags} --workers 2 --log-dir run".split()
    process = start("-m", "kfac_train.imagenet", *arguments)
    wait_for(lambda: checkpoints("run"), process)
    os.killpg(process.pid, signal.SIGINT)
    assert "Traceback" not in finish(process, 130)[1]
    assert 0 < run(f"{flags} --log-dir run")["resumed_from_step"] < 45
    run(f"{flags} --log-dir whole")
    assert_same(final_weights("run"), final_weights("whole"))
