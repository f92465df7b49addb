import csv
import io
import json
import math
import os
import pickle
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from processes import ROOT
from using import QUICK, SHARDED, STORED, documented, noise, save, train_digits, train_photos

from kfac_train import cifar, predict_images
from kfac_train.data.digits import load_digits
from kfac_train.models.resnet import CifarResNet
from kfac_train.recipes.predict import predict

DIGITS_RUN = str(STORED / "cifar/finished")
PHOTO_RUN, FACTORY = str(STORED / "imagenet/finished"), "released_models:small_cnn"


def nll(predictions, labels):
    pairs = zip(predictions, labels, strict=True)
    return -np.mean([math.log(found.probabilities[label]) for found, label in pairs])


def validation_nll(run, **keywords):
    found = predict_images(run, "val", **keywords)
    return nll(found, [Path(prediction.file).parent.name for prediction in found])


def test_digits_runs_score_on_files_as_they_did_in_training():
    pixels, labels = load_digits()[1]
    files = [save(Image.fromarray(image.numpy()), f"{n}.png") for n, image in enumerate(pixels)]
    summaries = {
        DIGITS_RUN: json.loads(Path(DIGITS_RUN, "summary.json").read_text()),
        "sharded": train_digits(f"{SHARDED} --ema-decay 0.5 --log-dir sharded"),
    }
    for run, summary in summaries.items():
        [expected] = [value for name, value in summary.items() if name.endswith("_nll")]
        found = predict_images(run, files, batch_size=100)
        assert nll(found, map(str, labels.tolist())) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("dataset", "files", "field", "names"),
    [
        (
            "cifar10",
            [*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"],
            "labels",
            {0: "airplane", 3: "cat", 9: "truck"},
        ),
        ("cifar100", ["train", "test"], "fine_labels", {0: "apple", 26: "crab", 99: "worm"}),
    ],
)
def test_a_cifar_run_has_its_names_and_normalisation(dataset, files, field, names):
    Path("data").mkdir()
    for number, file in enumerate(files):
        images = [noise(3 * number + n, 32, 32) for n in range(3)]
        planes = np.stack(images).transpose(0, 3, 1, 2).reshape(3, -1)
        Path("data", file).write_bytes(pickle.dumps({"data": planes, field: list(names)}))
    summary = cifar.RECIPE.run(f"--dataset {dataset} --model resnet8 {QUICK} --log-dir r".split())
    [expected] = [value for name, value in summary.items() if name.endswith("_nll")]
    found = predict_images("r", [save(image, f"{n}.png") for n, image in enumerate(images)])
    assert nll(found, names.values()) == pytest.approx(expected, rel=1e-4)


def test_a_fine_tuned_model_keeps_the_transform_of_its_weights():
    torch.save(CifarResNet(8).state_dict(), "weights.pt")
    config = {"mean": [0.2] * 3, "std": [0.6] * 3, "crop_pct": 0.6, "interpolation": "bicubic"}
    Path("config.json").write_text(json.dumps({"pretrained_cfg": config}))
    summary = train_photos("--model resnet8 --weights weights.pt --log-dir runs/photos")
    assert validation_nll("runs/photos") == pytest.approx(summary["val_nll"], rel=1e-5)

    [found] = predict_images("runs/photos/checkpoint-best.pt", save(noise(), "new/cat.jpg"))
    exec(documented("build_classifier"), names := {})
    expected = dict(zip(names["classes"], names["probabilities"].tolist()))
    assert found.probabilities == pytest.approx(expected)


def test_deep_grey_images_get_the_scale_of_the_training_set():
    def scan(seed):
        brightest = 60_000 if seed % 10 < 4 else 4_000  # The validation images are dark.
        return Image.fromarray(
            np.random.default_rng(seed).integers(brightest, size=(9, 9), dtype="u2")
        )

    summary = train_photos("--model resnet8 --log-dir run", make=scan)
    assert validation_nll("run") == pytest.approx(summary["val_nll"], rel=1e-5)


def test_a_factory_is_imported_only_when_the_user_names_it():
    summary = train_photos("--model using:from_timm --log-dir run")
    with pytest.raises(ValueError, match="--model using:from_timm"):
        predict_images("run", "val")
    with pytest.raises(ValueError, match="do not fit.*trained with --model using:from_timm"):
        predict_images("run", "val", model=FACTORY)
    found = validation_nll("run", model="using:from_timm")
    assert found == pytest.approx(summary["val_nll"], rel=1e-5)


def test_outputs_that_name_no_class_are_left_out():
    train_photos("--model using:lazy_and_wide --log-dir run")
    for found in predict_images("run", "val", model="using:lazy_and_wide"):
        assert found.probabilities.keys() == {"cat", "dog"}
        assert sum(found.probabilities.values()) == pytest.approx(1)


def test_an_image_gives_one_answer_however_it_was_saved():
    pixels = np.array(noise().convert("L"))
    pixels[:, :14] = 255
    grey = Image.fromarray(pixels)
    hidden = np.where(pixels == 255, 0, pixels)
    (exif := Image.Exif())[0x0112] = 6
    save(grey.convert("RGB"), "new/0 clean.png")
    save(grey.transpose(Image.Transpose.ROTATE_90), "new/turned.png", exif=exif)
    save(Image.fromarray(np.dstack([hidden] * 3 + [(pixels < 255) * np.uint8(255)])), "new/a.png")
    save(grey.convert("RGB").convert("CMYK"), "new/print.TIFF")
    save(Image.fromarray(pixels.astype(np.uint16) * 257), "new/deep.png")
    save(grey.convert("P"), "new/inner/é [1].gif")
    save(grey, os.fsdecode(b"new/caf\xe9.jpg"), format="PNG")
    Path("new/inner/up").symlink_to("..")
    Path("new/._a.png").write_text("A Mac's resource fork.")
    Path("new/notes.txt").write_text("No image.")
    with pytest.warns(UserWarning, match="left out.*notes.txt"):
        clean, *others = predict_images(PHOTO_RUN, Path("new"), model=FACTORY)
    assert len(others) == 6
    for other in others:
        assert other.probabilities == pytest.approx(clean.probabilities), other.file


def test_unreadable_files_are_named_and_the_rest_predicted(capsys, monkeypatch):
    monkeypatch.setattr("kfac_train.data.image_files.MAX_PIXELS", 1_000)
    first, last = save(noise(1), "first.png"), save(noise(2), "last.png")
    Path("cut.png").write_bytes(Path(first).read_bytes()[:200])
    Path("empty").mkdir()
    bad = ["cut.png", "missing.png", "empty", save(noise(3, 40, 40), "poster.png")]
    with pytest.raises(SystemExit) as stop:
        predict([DIGITS_RUN, first, *bad, "--batch-size", "2", last])
    output, errors = capsys.readouterr()
    assert stop.value.code == 1 and all(name in errors for name in bad) and "4 of 6" in errors
    alone = [predict_images(DIGITS_RUN, file)[0] for file in (first, last)]
    rows = [[found.file, found.label, f"{found.probability:.1%}"] for found in alone]
    assert [line.split() for line in output.splitlines()[1:]] == rows


def test_names_stay_text_in_a_spreadsheet_and_a_terminal(capsys):
    train_photos("--model resnet8 --log-dir run", classes=("=1+1", '@a,"b";c'))
    names = ["-2+3.png", "two\nlines\x1b[2J.png", os.fsdecode(b"\xff.png")]
    files = [save(noise(), name) for name in names]
    capsys.readouterr()
    predict(["--csv", "--top", "5", "run", "--", *files])
    rows = list(csv.DictReader(io.StringIO(capsys.readouterr().out)))
    assert [row["file"] for row in rows[::2]] == [
        "'-2+3.png",
        r"two lines\x1b[2J.png",
        r"\udcff.png",
    ]
    assert {row["class"] for row in rows} == {"'=1+1", '\'@a,"b";c'}
    assert sum(float(row["probability"]) for row in rows) == pytest.approx(3, abs=1e-5)
    predict(["run", *files[1:]])
    table = capsys.readouterr().out
    assert len(table.splitlines()) == 3 and "\x1b" not in table


def test_every_stored_image_run_predicts():
    fixtures, image = ROOT / "tests/fixtures", save(noise(), "a.png")
    for version in ("format-1", "format-2"):
        runs = sorted(fixtures.glob(f"{version}/recipes/[ci]*/stopped"))
        runs = [run for run in runs if run.parent.name != "compare"]
        assert runs
        for run in runs:
            model = json.loads((run / "config.json").read_text())["model"]
            [found] = predict_images(run, image, model=model)
            assert list(found.probabilities) and found.label.isdigit(), run


def test_a_diverged_model_names_no_class():
    checkpoint = torch.load(Path(DIGITS_RUN, "checkpoint-best.pt"))
    checkpoint["model"]["bn1.running_var"].fill_(math.nan)
    torch.save(checkpoint, "diverged.pt")
    [found] = predict_images("diverged.pt", save(noise(), "a.png"))
    assert found.label is None and "not finite" in found.error


@pytest.mark.parametrize(
    ("run", "flags", "words"),
    [
        (STORED / "lm/finished", [], "kfac_train.sample"),
        (STORED.parent / "finished", [], "load_checkpoint"),
        ("nowhere", [], "nowhere"),
        (DIGITS_RUN, ["--top", "0"], "--top"),
        (DIGITS_RUN, ["--model", FACTORY], "drop --model"),
    ],
)
def test_mistakes(run, flags, words, capsys):
    with pytest.raises(ValueError, match=words):
        predict([str(run), "a.png", "--csv", *flags])
    assert not capsys.readouterr().out


def test_the_example_predicts_with_a_cifar_run(monkeypatch, capsys):
    [found] = predict_images(DIGITS_RUN, save(noise(), "a.png"))
    monkeypatch.setattr(sys, "argv", ["predict.py", DIGITS_RUN, "a.png"])
    with pytest.raises(SystemExit) as stop:
        runpy.run_path(str(ROOT / "examples/predict.py"))
    assert not stop.value.code and f"a.png: {found.label} (" in capsys.readouterr().out
