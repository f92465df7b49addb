"""Our language models, as models of transformers that give the same log-probabilities."""

from typing import Any

import torch
from torch import Tensor, nn

from kfac_train.models.heads import AdaptiveHead
from kfac_train.models.llama import Llama
from kfac_train.models.transformer import Transformer
from kfac_train.runtime import huggingface

_GPT2_NORMS = {"attention_norm": "ln_1", "mlp_norm": "ln_2"}
_GPT2_MATRICES = {
    "query_key_value": "attn.c_attn",
    "attention_out": "attn.c_proj",
    "mlp_in": "mlp.c_fc",
    "mlp_out": "mlp.c_proj",
}


def _gpt2_config(model: Transformer) -> dict[str, Any]:
    shape = model.architecture
    return {
        "vocab_size": shape["vocab_size"],
        "n_positions": shape["context"],
        "n_embd": shape["width"],
        "n_layer": shape["layers"],
        "n_head": shape["heads"],
        "activation_function": "gelu",
        "layer_norm_epsilon": model.norm.eps,
        "resid_pdrop": shape["dropout"],
        "embd_pdrop": 0.0,
        "attn_pdrop": 0.0,
        "tie_word_embeddings": False,
        "bos_token_id": None,
        "eos_token_id": None,
    }


def _without_bias(norm: nn.LayerNorm, head: nn.Linear) -> Tensor:
    """The matrix M for which M (z + 1) = head(norm(x)), where z is x standardised.

    GPT-2's head has no bias. But z sums to zero, so a constant added to a row of M reaches only
    the ones, and can stand for that row's bias.
    """
    weight = head.weight.double()
    scaled = weight * norm.weight
    bias = weight @ norm.bias.double() + head.bias
    return (scaled + (bias - scaled.sum(1))[:, None] / weight.shape[1]).to(head.weight.dtype)


def _copy_to_gpt2(model: Transformer, target: Any) -> None:
    body = target.transformer
    body.wte.load_state_dict(model.tokens.state_dict())
    body.wpe.load_state_dict(model.positions.state_dict())
    for ours, theirs in zip(model.blocks, body.h):
        for name, their_name in _GPT2_NORMS.items():
            theirs.get_submodule(their_name).load_state_dict(getattr(ours, name).state_dict())
        for name, their_name in _GPT2_MATRICES.items():
            layer = theirs.get_submodule(their_name)
            layer.weight.copy_(getattr(ours, name).weight.T)
            layer.bias.zero_()
    if isinstance(model.head, AdaptiveHead):
        body.ln_f.load_state_dict(model.norm.state_dict())
        target.lm_head.load_state_dict(model.head.state_dict())
    else:
        body.ln_f.weight.fill_(1)
        body.ln_f.bias.fill_(1)
        target.lm_head.weight.copy_(_without_bias(model.norm, model.head))


def _adaptive(model: Llama | Transformer, config: dict[str, Any], head: AdaptiveHead) -> Any:
    from kfac_train.recipes.exports import modeling_adaptive as adaptive  # It needs transformers.

    is_llama = isinstance(model, Llama)
    built = adaptive.AdaptiveLlamaForCausalLM if is_llama else adaptive.AdaptiveGPT2ForCausalLM
    # Saving a registered class copies its file into the folder.
    built.config_class.register_for_auto_class()
    built.register_for_auto_class("AutoModelForCausalLM")
    cutoffs, div_value = model.architecture["cutoffs"], head.softmax.div_value
    return built(built.config_class(**config, cutoffs=cutoffs, div_value=div_value))


@torch.no_grad()
def for_transformers(model: Llama | Transformer) -> Any:
    transformers = huggingface.require("transformers", "Exporting a language model")
    if isinstance(model, Llama):
        if not isinstance(model.head, AdaptiveHead):
            return model.to_transformers()
        return model.copy_to(_adaptive(model, model.transformers_config(), model.head))
    config = _gpt2_config(model)
    if isinstance(model.head, AdaptiveHead):
        target = _adaptive(model, config, model.head)
    else:
        target = transformers.GPT2LMHeadModel(transformers.GPT2Config(**config))
    _copy_to_gpt2(model, target)
    return target
