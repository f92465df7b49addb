"""kfac-pytorch's flags and checkpoints. The adapter meets a stand-in, and the library too."""

import importlib.util
import json
import sys
from pathlib import Path

import pytest
import torch
from oracles import assert_same, grads, images, small_cnn, wavy
from processes import DIGITS, ROOT, checkpoints, final_weights, torchrun
from torch.testing import assert_close
from toys import SignalAt, fit, points

from kfac_train import cifar, imagenet
from kfac_train.kfac_pytorch.adapter import KFACPytorch
from kfac_train.models.resnet import CifarResNet
from kfac_train.preconditioner.settings import Settings
from kfac_train.runtime.errors import UsageError

needs_library = pytest.mark.skipif(
    importlib.util.find_spec("kfac") is None, reason="needs kfac-pytorch"
)


@pytest.fixture(params=["stand-in", pytest.param("installed", marks=needs_library)])
def library(request, monkeypatch):
    def forget():
        for name in [name for name in sys.modules if name.partition(".")[0] == "kfac"]:
            del sys.modules[name]

    forget()
    if request.param == "stand-in":
        monkeypatch.syspath_prepend(ROOT / "tests/stand_ins")
    yield
    forget()


SHARED = """--seed 1 --batch-size 32 --val-batch-size 64 --batches-per-allreduce 2 --epochs 1
    --base-lr 0.01 --lr-decay 1 2 --warmup-epochs 0.2 --momentum 0.8 --weight-decay 1e-4
    --checkpoint-freq 2 --kfac-grad-worker-fraction 0.25"""
THEIRS = "--no-cuda --fp16 --backend gloo --checkpoint-format c{epoch}.tar"
COMMANDS = {
    "older": f"""{THEIRS} --local_rank 0 --kfac-update-freq 2 --kfac-cov-update-freq 1
        --kfac-update-freq-alpha 3 --kfac-update-freq-decay 0.5 --use-inv-kfac --stat-decay 0.9
        --damping 0.01 --damping-alpha 0.3 --damping-decay 0.5 --kl-clip 0.002 --skip-layers LINEAR
        --coallocate-layer-factors --kfac-comm-method hybrid_opt""",
    "newer": f"""{THEIRS} --local-rank=0 --kfac-inv-update-steps 2 --kfac-factor-update-steps 1
        --kfac-update-steps-alpha 3 --kfac-update-steps-decay 0.5 --kfac-inv-method
        --kfac-factor-decay 0.9 --kfac-damping 0.01 --kfac-damping-alpha 0.3
        --kfac-damping-decay 0.5 --kfac-kl-clip 0.002 --kfac-skip-layers (?i)LINEAR
        --kfac-colocate-factors --kfac-strategy hybrid-opt""",
    "ours": """--device cpu --precision fp16 --dist-backend gloo --kfac-update-freq 2
        --kfac-factor-update-freq 1 --kfac-update-freq-alpha 3 --kfac-update-freq-decay 0.5
        --kfac-method inverse --kfac-factor-decay 0.9 --kfac-damping 0.01 --kfac-damping-alpha 0.3
        --kfac-damping-decay 0.5 --kfac-kl-clip 0.002 --kfac-skip-layers (?i)LINEAR
        --kfac-strategy hybrid-opt""",
}


def run(flags):
    return cifar.RECIPE.run([*DIGITS, *flags.split()])


def resolved(recipe, flags):
    return recipe.resolve(recipe.read_flags(flags.split()))


@pytest.mark.parametrize("recipe", [cifar.RECIPE, imagenet.RECIPE])
def test_all_three_spellings_mean_the_same(recipe, monkeypatch, capsys):
    monkeypatch.setenv("LOCAL_RANK", "0")
    older, newer, ours = (resolved(recipe, f"{SHARED} {flags}") for flags in COMMANDS.values())
    assert older == newer == ours
    errors = capsys.readouterr().err
    assert errors.count("--coallocate-layer-factors") == errors.count("--skip-layers") == 1
    with pytest.raises(UsageError, match="--damping.*different"):
        resolved(recipe, "--damping 1 --kfac-damping 2")


def test_old_and_new_commands_give_identical_runs_and_advice(capsys):
    run("--max-steps 3 --log-dir old --damping 0.01 --kl-clip 0.01 --kfac-inv-update-steps 2")
    advice = capsys.readouterr().err.splitlines()[-1].split()
    run("--max-steps 3 --log-dir new --kfac-damping 0.01 --kfac-kl-clip 0.01 --kfac-update-freq 2")
    assert_same(final_weights("old"), final_weights("new"))
    advised = resolved(cifar.RECIPE, " ".join(advice[3:]))
    assert advised == resolved(
        cifar.RECIPE, " ".join(DIGITS) + " --max-steps 3 --log-dir old --kfac-update-freq 2"
    )


def test_the_preset():
    options, criterion = resolved(cifar.RECIPE, "--preset kaisa --epochs 90")
    assert (options.model, options.epochs, options.lr_decay) == ("resnet32", 90, (35, 75, 90))
    assert (options.kfac_backend, options.kfac_damping) == ("kfac-pytorch", 0.003)
    assert (options.lr_schedule, options.nesterov, criterion.options.label_smoothing) == (
        "step",
        False,
        0,
    )
    assert resolved(imagenet.RECIPE, "--preset kaisa").options.kfac_update_freq == 100
    assert (
        resolved(cifar.RECIPE, "--preset kaisa --kfac-backend native").options.kfac_kl_clip == 1e-3
    )


@pytest.mark.parametrize("words", ["not installed", "unrelated"])
def test_a_missing_or_unrelated_library(monkeypatch, tmp_path, words):
    monkeypatch.delitem(sys.modules, "kfac", raising=False)
    elsewhere = [folder for folder in sys.path if not Path(folder, "kfac").exists()]
    monkeypatch.setattr(sys, "path", [str(tmp_path), *elsewhere])
    if words == "unrelated":
        Path("kfac").mkdir()
        Path("kfac/__init__.py").write_text("raise SystemExit('imported')")
    with pytest.raises(UsageError, match=f"{words}.*github.com/gpauloski/kfac-pytorch"):
        run("--kfac-backend kfac-pytorch")


def their_checkpoint(path, make_preconditioner=None):
    """What its example saves after two epochs."""
    model = CifarResNet(8)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda epoch: 1)
    preconditioner = make_preconditioner and make_preconditioner(model)
    for _ in range(2):
        wavy(model(torch.randn(4, 3, 8, 8))).backward()
        for part in filter(None, (preconditioner, optimizer, scheduler)):
            part.step()
    parts = {
        "model": model,
        "optimizer": optimizer,
        "preconditioner": preconditioner,
        "lr_scheduler": scheduler,
    }
    path.parent.mkdir()
    torch.save({name: part and part.state_dict() for name, part in parts.items()}, path)
    return model, optimizer


def test_its_checkpoint_in_the_log_dir_resumes(capsys):
    model, optimizer = their_checkpoint(Path("run/checkpoint_2.pth.tar"))
    with pytest.raises(UsageError, match="epoch 2.*--epochs"):
        run("--log-dir run --epochs 1")
    assert run("--log-dir run --epochs 2")["resumed_from_step"] == 88
    assert "gathered afresh" in capsys.readouterr().err
    saved = torch.load(checkpoints("run")[-1])
    assert_same(saved["model"], model.state_dict())
    by_group = sorted(model.parameters(), key=lambda parameter: parameter.ndim == 1)
    assert_same(list(saved["optimizer"]["state"].values()), [optimizer.state[p] for p in by_group])
    assert run("--log-dir run --max-steps 90")["steps"] == 90


@needs_library
@pytest.mark.parametrize("backend", ["native", "kfac-pytorch"])
def test_a_checkpoint_with_the_real_librarys_state(backend):
    from kfac.preconditioner import KFACPreconditioner

    their_checkpoint(Path("old/checkpoint_2.pth.tar"), KFACPreconditioner)
    run(f"--resume old/checkpoint_2.pth.tar --max-steps 90 --kfac-backend {backend} --log-dir run")
    steps = torch.load(checkpoints("run")[-1])["preconditioner"]["steps"]
    assert steps == (90 if backend == "native" else 4)


def test_the_adapter_gives_the_librarys_update_where_the_library_breaks(library):
    from kfac.preconditioner import KFACPreconditioner

    plain = small_cnn().float()
    guarded = small_cnn(inplace=True).float().to(memory_format=torch.channels_last)
    library = KFACPreconditioner(plain, skip_layers=["^2$"])
    settings = Settings(
        update_freq=1, damping=1e-3, kl_clip=1e-3, factor_decay=0.95, method="eigen"
    )
    optimizer = torch.optim.SGD(guarded.parameters(), 0.1)
    adapter = KFACPytorch(
        guarded, optimizer, settings, skip_layers=[], grad_scaler=None, accumulation_steps=1
    )
    x = images().float()
    wavy(guarded(x * torch.nan)).backward()
    assert not adapter.step()
    wavy(plain(x)).backward()
    wavy(guarded(x.contiguous(memory_format=torch.channels_last))).backward()
    library.step()
    assert adapter.step()
    assert_close(grads(guarded), grads(plain), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_the_backend_trains_and_resumes_exactly(library, precision):
    settings = {"kfac_backend": "kfac-pytorch", "kfac_damping": 0.1, "kfac_kl_clip": 0.01}
    settings |= {"kfac_update_freq": 5, "kfac_factor_update_freq": 1, "precision": precision}
    data = points(256)
    data.tensors[1].copy_(data.tensors[0][:, 0] > 0)
    settings |= {"train": data, "val": data, "epochs": 2, "lr": 0.2}
    assert fit("whole", **settings)["val_accuracy"] > 0.9
    with pytest.raises(SystemExit):
        fit(callbacks=[SignalAt(12)], **settings)
    fit(**settings)
    assert_same(final_weights("run"), final_weights("whole"))


@needs_library
def test_the_library_trains_resumes_and_runs_under_torchrun():
    flags = [*DIGITS, *["--kfac-backend", "kfac-pytorch", "--max-steps", "50", "--log-dir", "run"]]
    job = cifar.RECIPE.resolve(cifar.RECIPE.read_flags(flags))
    with pytest.raises(SystemExit):
        cifar.RECIPE.train(job, [SignalAt(14)])
    cifar.RECIPE.run([*flags, "--log-dir", "whole"])
    cifar.RECIPE.run([*flags, "--log-dir", "resumed", "--resume", str(checkpoints("run")[-1])])
    assert_same(final_weights("resumed"), final_weights("whole"))
    torchrun(2, "-m", "kfac_train.cifar", *flags, "--kfac-strategy", "mem-opt")
    summary = json.loads(Path("run/summary.json").read_text())
    assert summary["resumed_from_step"] == 15 and summary["val_accuracy"] > 0.5
