"""Stock `transformers` and `timm` architectures, built small, with an input and a loss for each."""

import inspect
import random
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import timm
import torch
import transformers
from torch import Tensor, nn
from transformers.models.auto import modeling_auto

MAX_WEIGHTS = 4_000_000
VOCABULARY, WIDTH = 128, 32
SMALL = {
    ("hidden_size", "d_model", "n_embd", "embed_dim", "embedding_size", "projection_dim"): WIDTH,
    ("intermediate_size", "d_ff", "encoder_ffn_dim", "decoder_ffn_dim", "ffn_dim"): 2 * WIDTH,
    ("moe_intermediate_size", "shared_expert_intermediate_size", "out_hidden_size"): WIDTH,
    ("num_hidden_layers", "num_layers", "num_decoder_layers", "depth"): 2,
    ("encoder_layers", "decoder_layers"): 2,
    ("num_attention_heads", "num_key_value_heads", "num_heads"): 2,
    ("encoder_attention_heads", "decoder_attention_heads", "num_experts_per_tok"): 2,
    ("head_dim", "d_kv", "state_size"): WIDTH // 2,
    ("num_experts", "num_local_experts", "n_routed_experts"): 4,
    ("mamba_d_state", "mamba_d_head", "mamba_head_dim", "ssm_state_size"): WIDTH // 2,
    ("mamba_n_heads", "mamba_num_heads", "mamba_chunk_size", "chunk_size"): 4,
    ("linear_key_head_dim", "linear_value_head_dim", "linear_head_dim"): WIDTH // 2,
    ("linear_num_key_heads", "linear_num_value_heads", "linear_num_heads"): 2,
    ("mamba_d_ssm",): 2 * WIDTH,
    ("vocab_size",): VOCABULARY,
    ("max_position_embeddings", "max_target_positions"): 32,
    ("max_source_positions",): 16,
    ("image_size",): 32,
    ("patch_size",): 8,
    ("n_group", "topk_group", "n_groups"): 1,
}
KINDS = {
    "decoder": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "encoder": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "encoder-decoder": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "audio": modeling_auto.MODEL_FOR_AUDIO_CLASSIFICATION_MAPPING_NAMES,
    "vision-language": modeling_auto.MODEL_FOR_ZERO_SHOT_IMAGE_CLASSIFICATION_MAPPING_NAMES,
}
# Each of these is drawn from the decoders, by a word in its configuration.
DECODER_KINDS = {"mixture of experts": "expert", "state-space": "time_step"}


class Case(NamedTuple):
    model: nn.Module
    loss: Callable[[], Tensor]


def _shrunk(config: Any) -> Any:
    for names, value in SMALL.items():
        for name in names:
            if type(getattr(config, name, None)) is int:
                setattr(config, name, value)
    for name, value in list(vars(config).items()):
        if isinstance(value, transformers.PreTrainedConfig):
            _shrunk(value)
        elif name.endswith("token_id") and value is not None:
            setattr(config, name, 0 if "pad" in name else 1)
        elif name.endswith(("layer_types", "layers_block_type")) and value:
            setattr(config, name, [value[0], value[-1]])
        elif name == "conv_dim":
            config.conv_dim = [WIDTH] * len(value)
    return config


def _inputs(kind: str, model: Any) -> dict[str, Any]:
    tokens = torch.randint(2, VOCABULARY, (4, 12))
    if kind == "vision-language":
        return {"input_ids": tokens, "pixel_values": torch.randn(4, 3, 32, 32), "return_loss": True}
    if kind != "audio":
        return {"input_ids": tokens, "labels": tokens}
    if "input_values" in inspect.signature(model.forward).parameters:
        return {"input_values": torch.randn(4, 8000), "labels": torch.arange(4) % 2}
    return {"input_features": torch.randn(4, 80, 32), "labels": torch.arange(4) % 2}


def _check_size(make: Callable[[], nn.Module]) -> None:
    with torch.device("meta"):
        if sum(parameter.numel() for parameter in make().parameters()) > MAX_WEIGHTS:
            raise ValueError("it is still large")


def build(kind: str, name: str) -> Case:
    """It raises if this plain way of shrinking does not give a small model that runs."""
    torch.manual_seed(0)
    if kind == "image":
        _check_size(lambda: timm.create_model(name, num_classes=10))
        model: Any = timm.create_model(name, num_classes=10)
        size = model.default_cfg["input_size"][-1] if model.default_cfg["fixed_input_size"] else 64
        images = torch.randn(2, 3, size, size)
        return Case(model, lambda: nn.functional.cross_entropy(model(images), torch.arange(2)))
    model_class = getattr(transformers, KINDS.get(kind, KINDS["decoder"])[name])
    config = _shrunk(transformers.AutoConfig.for_model(name))
    config.use_cache = False
    _check_size(lambda: model_class(config))
    model = model_class(config).train()
    inputs = _inputs(kind, model)
    return Case(model, lambda: model(**inputs).loss)


def shuffled_names(kind: str, seed: int) -> Iterator[str]:
    """From the libraries' own lists. Of timm's, one from each family in turn."""
    draw = random.Random(f"{kind} {seed}")
    if kind == "image":
        families = timm.list_modules()
        for family in draw.sample(families, len(families)):
            names = timm.list_models(module=family)
            yield from sorted(names, key=lambda name: (not _sounds_small(name), name))[:1]
        return
    names = sorted(KINDS.get(kind, KINDS["decoder"]))
    for name in draw.sample(names, len(names)):
        fields = " ".join(inspect.signature(transformers.CONFIG_MAPPING[name]).parameters)
        if DECODER_KINDS.get(kind, "") in fields:
            yield name


def _sounds_small(name: str) -> bool:
    return any(
        word in name for word in ("atto", "nano", "pico", "xxs", "tiny", "b0", "050", "test")
    )
