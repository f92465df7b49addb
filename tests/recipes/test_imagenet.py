import json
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

from kfac_train.data import image_files, image_listing
from kfac_train.data.digits import load_digits
from kfac_train.data.examples import Request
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
    assert "8 cut.png" in errors and "cannot be decoded (3)" in errors and "Thumbs.db" in errors


def test_an_image_found_damaged_in_training_is_named_and_counted(monkeypatch, capsys):
    monkeypatch.setattr(image_listing, "DECODE_UP_TO", 0)
    for path in (Path("train/one/1.png"), Path("val/one/1.png")):
        path.write_bytes(path.read_bytes()[:60])
    assert run("--val-dir val")["val_ignored_targets"] == 1
    assert "train/one/1.png is unreadable" in capsys.readouterr().err


def test_the_parent_of_train_and_val_gives_the_splits(capsys):
    Path("test/one").mkdir(parents=True)
    Path("train/lost").symlink_to("unmounted")
    summary = run("--log-dir .run", ".")
    output, errors = capsys.readouterr()
    assert summary["val_examples"] == 9 and "24 images in 3 classes" in output
    assert "one (8), two (8)" in output and "9 images from val" in output
    assert "test data (1): test" in errors and "lead nowhere (1): train/lost" in errors
    with pytest.raises(UsageError, match="holds the splits"):
        shutil.copytree("train/one", "flat/train")
        shutil.copytree("train/two", "flat/val")
        run("", "flat")
    Path("flat/val").rename("flat/bus")
    run("", "flat")
    assert "bus (" in capsys.readouterr().out


def task(flags):
    flags = flags if "--train-dir" in flags else f"--train-dir train {flags}"
    arguments = f"--model resnet8 --workers 0 {flags}".split()
    return RECIPE.build_task(RECIPE.resolve(RECIPE.read_flags(arguments)).options, "cpu")


def test_copies_of_training_images_are_not_scored(capsys):
    shutil.copy("train/one/0.png", "val/one/same bytes.png")
    Image.open("train/two/0.png").save("val/two/same pixels.bmp")
    assert run("--val-dir val --log-dir run")["val_examples"] == 9
    assert "copies of training images (2)" in capsys.readouterr().err
    (copies,) = json.loads(Path("run/data.json").read_text())["left_out"].values()
    assert copies == ["val/one/same bytes.png", "val/two/same pixels.bmp"]
    with pytest.raises(UsageError, match="24 of 24 validation images are copies"):
        task("--val-dir train")


def test_other_layouts_of_the_splits():
    def sizes(flags):
        built = task(flags)
        return len(built.train_data), len(built.val_data), built.scored_on

    for train, val in (
        ("seg/seg_train", "seg/seg_eval"),
        ("inner", "inner/val"),
        ("odd/train", "odd/more"),
    ):
        shutil.copytree("train", train)
        shutil.copytree("val", val)
    assert sizes("--train-dir seg") == sizes("--train-dir inner") == (24, 9, "validation")
    with pytest.raises(UsageError, match="could be the training split.*--train-dir odd/train"):
        task("--train-dir odd")
    assert sizes(f"--val-dir {shutil.copytree('val', 'test')}") == (24, 9, "test")
    shutil.rmtree("seg/seg_eval")
    shutil.copytree("val/one", "seg/val")
    with pytest.raises(UsageError, match="^the validation folder seg/val holds 3 images but no"):
        task("--train-dir seg")


def test_deep_grey_images_share_one_scale():
    for name, value in (("train/one/0", 60_000), ("train/one/1", 4000), ("val/one/0", 200)):
        Image.fromarray(np.full((8, 8), value, np.uint16)).save(f"{name}.png")
        Image.new("L", (8, 8), value >> 8).save(f"{name.replace('one', 'two')}.png")
    built = task("--val-dir val --image-size 8")
    for data, deep, plain in ((built.train_data, [8, 9], [16, 17]), (built.val_data, [3], [6])):
        assert torch.equal(data.load(Request(deep))[0], data.load(Request(plain))[0])
    assert built.callbacks[0].description["grey_ranges"] == {"integer": [0, 65535]}


def test_no_class_is_held_out_whole():
    for number in range(1, 8):
        Path(f"train/one/{number}.png").unlink()
    train = task("--val-share 0.9").train_data
    assert set(train.load(Request(list(range(len(train)))))[1].tolist()) == {0, 1, 2}


def test_new_renamed_and_copied_images_move_no_other():
    def held_out():
        built = task("--val-share 0.3")
        listing = built.val_data.whole.listing
        return built.fingerprints, [listing.path(i).read_bytes() for i in built.val_data.indices]

    fingerprints, before = held_out()
    shutil.copytree("train", "moved")
    assert task("--train-dir moved").fingerprints == fingerprints
    known = {path.read_bytes() for path in Path("train").glob("*/*")}
    for number, path in enumerate(sorted(Path("train").glob("*/*"))):
        shutil.copy(path.rename(path.with_stem(f"{99 - number}")), f"train/one/copy {number}.png")
    shutil.copy("val/one/0.png", "train/one/0 new.png")
    changed, after = held_out()
    assert changed != fingerprints and 2 < len(before) < 14
    assert sorted(image for image in after if image in known) == sorted(before * 2)


@pytest.mark.parametrize("mode", ["center", "squash"])
def test_weights_are_scored_with_timms_own_transform(mode, capsys):
    from timm.data import create_transform

    settings = {"input_size": [3, 20, 20], "crop_pct": 0.9, "interpolation": "bicubic"}
    settings |= {"mean": [0.5] * 3, "std": [0.2] * 3, "crop_mode": mode}
    save_file(CifarResNet(8).state_dict(), "model.safetensors")
    Path("config.json").write_text(json.dumps({"pretrained_cfg": settings}))
    photo = Image.fromarray(np.random.default_rng(0).integers(256, size=(50, 71, 3), dtype="uint8"))
    photo.save(f"val/{CLASSES[0]}/0.png")
    flags = "--val-dir val --weights model.safetensors"
    seen = task(flags).val_data.load(Request([0]))[0][0]
    torch.testing.assert_close(seen, create_transform(**settings)(photo))
    assert task(f"{flags} --eval-transform standard").val_data.size == 224
    Path("config.json").write_text("")
    assert task(flags).val_data.size == 224 and "config.json is empty" in capsys.readouterr().err


def test_weights_without_batch_counts_load():
    weights = {k: v for k, v in CifarResNet(8).state_dict().items() if "num_batches" not in k}
    torch.save(weights, "old.pth")
    assert torch.equal(task("--weights old.pth").make_model().conv1.weight, weights["conv1.weight"])


def test_folder_mistakes(monkeypatch):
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
