"""Memory on the shapes of real models, on the meta device, which also raises on a host read."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, GPT2Config, LlamaConfig

from kfac_train import KFAC, KFACOptimizer


def llama_3_8b():
    shape = {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8}
    return AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=128256, **shape))


def lora():
    return get_peft_model(llama_3_8b(), LoraConfig(r=16, target_modules="all-linear"))


def gpt2():
    return AutoModelForCausalLM.from_config(GPT2Config())


@pytest.mark.parametrize("make", [gpt2, llama_3_8b, lora])
def test_state_over_adamws(make):
    with torch.device("meta"):
        model = make()
    optimizer = KFACOptimizer(model)
    optimizer.step()  # With no gradients, it only builds the state.
    held = sum(getattr(t, "nbytes", 0) for s in optimizer.state.values() for t in s.values())
    report = optimizer.report()
    # The state starts on the cheapest rung, and the report shows the most expensive.
    assert held <= report.memory_bytes + 12 <= 1.5 * 8 * report.trainable_weights
    assert report.covered_share > 0.99


def test_the_optimizer_never_reads_from_the_device():
    with torch.device("meta"):
        model = torch.nn.TransformerEncoderLayer(2048, 16, 8192)
        optimizer = KFACOptimizer(model)
        for _ in range(4):
            optimizer.zero_grad()
            model(torch.empty(1024, 32, 2048)).sum().backward()
            optimizer.step()
    assert optimizer.report().covered_share > 0.99
    assert all(row.has_rows for row in optimizer.report().layers if row.preconditioned)


def test_kfac_warns_of_wide_factors_on_thin_matrices():
    with torch.device("meta"):
        model = lora()
    with pytest.warns(UserWarning, match=r"10\.\d+ GB.*AdamW takes 0.34.*KFACOptimizer"):
        KFAC(model, torch.optim.SGD(model.parameters()))
