"""A factory for `lm --model`: distilgpt2 with adapters of rank 8 on all its hidden matrices."""

from peft import LoraConfig, get_peft_model
from torch import nn
from transformers import AutoModelForCausalLM


def distilgpt2() -> nn.Module:
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", use_cache=False)
    adapters = LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", fan_in_fan_out=True)
    return get_peft_model(model, adapters)
