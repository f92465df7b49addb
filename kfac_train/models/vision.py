"""torchvision's classifiers, and pretrained weights for them."""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torchvision
from torch import Tensor, nn
from torchvision.transforms import InterpolationMode

from kfac_train.data.folder_images import CentreCrop
from kfac_train.data.tensor_images import Normalisation
from kfac_train.models.factories import build_small_classifier
from kfac_train.models.resnet import DEPTHS
from kfac_train.runtime import console, huggingface
from kfac_train.runtime.errors import UsageError, first_line

FILE_SUFFIXES = (".pt", ".pth", ".tar", ".bin", ".safetensors")


class Pretrained(NamedTuple):
    weights: dict[str, Tensor]
    normalisation: Normalisation | None = None
    classes: list[str] | None = None
    size: int | None = None
    crop: CentreCrop | None = None


def build_classifier(name: str, num_classes: int, image_size: int) -> nn.Module:
    if name in DEPTHS or ":" in name:
        return build_small_classifier(name, num_classes)
    _check_name(name)
    keywords: dict[str, Any] = {"num_classes": num_classes}
    if name.startswith("vit_"):
        keywords["image_size"] = image_size
    elif name in ("googlenet", "inception_v3"):
        keywords |= {"aux_logits": False, "init_weights": True, "transform_input": True}
    try:
        return torchvision.models.get_model(name, **keywords)
    except (AssertionError, ValueError) as error:
        raise UsageError(
            f"--model {name}, --image-size {image_size}: {first_line(error)}"
        ) from None


def _check_name(name: str) -> None:
    if name not in torchvision.models.list_models(torchvision.models):
        raise UsageError(
            f"--model {name!r} is unknown: give a torchvision classifier such as resnet18, one of "
            f"{', '.join(DEPTHS)}, or package.module:factory"
        )


def head_name(model: nn.Module) -> str:
    """The name of the last linear or convolutional layer."""
    names = [name for name, m in model.named_modules() if isinstance(m, nn.Linear | nn.Conv2d)]
    return names[-1] if names else ""


def freeze(model: nn.Module, patterns: tuple[str, ...]) -> None:
    for pattern in patterns:
        try:
            matches = [p for name, p in model.named_parameters() if re.search(pattern, name)]
        except re.error as error:
            raise UsageError(f"--freeze {pattern!r} is no regular expression: {error}") from None
        if not matches:
            example = next(name for name, _ in model.named_parameters())
            raise UsageError(f"--freeze {pattern!r} matches no parameter; names are like {example}")
        for parameter in matches:
            parameter.requires_grad_(False)
    if patterns and not any(parameter.requires_grad for parameter in model.parameters()):
        raise UsageError("--freeze leaves nothing to train")


def read_pretrained(source: str, model: str, may_download: bool) -> Pretrained:
    """From a file, a Hugging Face repository (`owner/name`), or torchvision by name."""
    path = Path(source).expanduser()
    if path.exists() or path.suffix in FILE_SUFFIXES:
        return _from_file(path)
    if "/" not in source:
        return _from_torchvision(source, model, may_download)
    hub = huggingface.require("huggingface_hub", f"--weights {source}")
    with huggingface.loading("--weights", source, "a file", may_download):
        for name in ("config.json", "model.safetensors"):
            path = Path(hub.hf_hub_download(source, name, local_files_only=not may_download))
    return _from_file(path)


def _from_torchvision(name: str, model: str, may_download: bool) -> Pretrained:
    if model not in torchvision.models.list_models(torchvision.models):
        raise UsageError(
            f"--weights {name!r} is not a file, and --model {model} is not torchvision's"
        )
    known = torchvision.models.get_model_weights(model).__members__
    weights = known.get(name.rpartition(".")[2].upper())
    if weights is None:
        raise UsageError(
            f"--weights {name!r} is not a file or one of {model}'s: {', '.join(known)}"
        )
    cached = Path(torch.hub.get_dir()) / "checkpoints" / weights.url.rpartition("/")[2]
    try:
        if not (may_download or cached.exists()):
            raise OSError("--no-download is set")
        state = torchvision.models.get_model(model, weights=weights).state_dict()
    except (OSError, RuntimeError) as error:
        raise UsageError(
            f"--weights {name}: could not get {weights.url} as {cached}: {first_line(error)}. Put "
            "it there yourself, or give a file"
        ) from None
    transforms = weights.transforms()
    normalisation = Normalisation(tuple(transforms.mean), tuple(transforms.std))
    size = transforms.crop_size[0]
    crop = CentreCrop(size / transforms.resize_size[0], transforms.interpolation.value)
    return Pretrained(state, normalisation, None, size, crop)


def _from_file(path: Path) -> Pretrained:
    from safetensors.torch import load_file

    if not path.is_file():
        raise UsageError(f"--weights {path} is not a file")
    try:
        if path.suffix.lower() == ".safetensors":
            content: Any = load_file(path)
        else:
            content = torch.load(path, map_location="cpu", weights_only=True)
        weights = content.get("model", content.get("state_dict", content))
        if not weights or not all(isinstance(value, Tensor) for value in weights.values()):
            raise ValueError
    except Exception:  # Damaged bytes can raise anything from a decoder.
        raise UsageError(
            f"--weights {path} is damaged, or is not a state dict of plain tensors"
        ) from None
    if own := content.get("image_model"):
        crop = CentreCrop(*own["crop"]) if own.get("crop") else None
        normalisation = Normalisation(own["mean"], own["std"])
        return Pretrained(weights, normalisation, content["classes"], own["size"], crop)
    config = path.with_name("config.json")
    try:
        return _with_timm_config(weights, json.loads(config.read_bytes()))
    except FileNotFoundError:
        pass
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        console.warn(
            f"{config} is empty, damaged or not timm's ({first_line(error)}), so the weights get "
            "ImageNet's normalisation and crop"
        )
    return Pretrained(weights)


def _with_timm_config(weights: dict[str, Tensor], config: dict[str, Any]) -> Pretrained:
    settings = config.get("pretrained_cfg", config)  # Older files have these keys at the top.
    normalisation = size = crop = None
    if "mean" in settings:
        normalisation = Normalisation(*(tuple(map(float, settings[k])) for k in ("mean", "std")))
    if "input_size" in settings:
        size = int(settings["input_size"][-1])
    if settings.keys() & {"input_size", "crop_pct"}:
        # What is not given takes timm's own default.
        method = InterpolationMode(
            (settings.get("interpolation") or "bicubic").strip().lower()
        ).value
        share = float(settings.get("crop_pct") or 0.875)
        if not 0.1 <= share <= 2:
            raise ValueError(f"its crop_pct is {share}")
        crop = CentreCrop(share, method, settings.get("crop_mode") == "squash")
    return Pretrained(weights, normalisation, None, size, crop)
