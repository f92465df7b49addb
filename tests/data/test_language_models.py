import numpy as np
import pytest
import torch
from torch import Tensor
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only

from kfac_train import CriterionsFactory, KFACOptimizer
from kfac_train.data.text.batches import pad_sequences
from kfac_train.models.huggingface import HuggingFaceModel
from kfac_train.models.language import score_tokens
from kfac_train.models.llama import Llama
from kfac_train.models.transformer import Transformer

SHAPE = {"context": 9, "layers": 2, "width": 16, "heads": 2}
MODELS = {
    "transformer": lambda: Transformer(12, **SHAPE),
    "adaptive": lambda: Transformer(12, **SHAPE, cutoffs=(3, 5, 9)),
    "llama": lambda: Llama(12, **SHAPE),
    "huggingface": lambda: HuggingFaceModel(Llama(12, **SHAPE).to_transformers()),
}


def ragged():
    random = np.random.default_rng(0)
    return pad_sequences([random.integers(12, size=n) for n in (10, 4, 7, 9)], [3, 1, 2, 5])


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("texts", [12, 10_000])
def test_the_optimizer_sees_texts_come_again_in_other_batches(name, texts):
    random, model = np.random.default_rng(0), MODELS[name]()
    data = [random.integers(12, size=random.integers(7, 11)) for _ in range(texts)]
    optimizer = KFACOptimizer(model, total_steps=100, update_freq=1)
    for _ in range(20):
        batch = pad_sequences([data[i] for i in random.permutation(texts)[:4]], [2] * 4)
        optimizer.zero_grad()
        score_tokens(model, batch).target.sum().backward()
        optimizer.step()
    assert ("The data repeats" in str(optimizer.report())) == (texts == 12)


def test_llama_is_transformers_llama():
    ours = Llama(12, **SHAPE)
    for parameter in ours.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    theirs, tokens = ours.to_transformers(), torch.randint(12, (3, 10))
    assert type(theirs).__name__ == "LlamaForCausalLM"
    assert sum(p.numel() for p in ours.parameters()) == theirs.num_parameters()
    loss = -ours(tokens[:, :-1], tokens[:, 1:]).target.mean()
    expected = theirs(tokens, labels=tokens).loss
    assert_close(loss, expected)
    (loss + expected).backward()
    assert_close(ours.tokens.weight.grad, theirs.model.embed_tokens.weight.grad)


@pytest.mark.parametrize("name", ["adaptive", "huggingface"])
def test_selecting_positions_changes_neither_scores_nor_gradients(name):
    model, batch = MODELS[name]().double(), ragged()
    results = []
    for given in (batch, tuple(batch)):
        scores = score_tokens(model, given, padding_index=4).target
        results.append((scores, torch.autograd.grad(scores.sum(), list(model.parameters()))))
    assert_close(*results)


def test_the_adaptive_head_is_torchs_and_follows_a_loaded_order():
    saved, model, batch = MODELS["adaptive"](), MODELS["adaptive"](), ragged()
    saved.head.order_by(torch.randperm(12))
    model.load_state_dict(saved.state_dict())
    tokens, targets = batch
    kept = targets >= 0
    expected = saved.head.softmax(saved._hidden(tokens)[kept], saved.head.ranks[targets[kept]])
    assert_close(score_tokens(model, batch).target[kept], expected.output)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("criterion", ["token_cross_entropy", "dpo", "simpo", "cpo", "orpo"])
def test_a_step_reads_nothing_from_the_device(name, criterion, monkeypatch):
    """The meta device has no values, so it raises on a read."""
    # transformers has one read of its own, with which it looks for packed sequences.
    monkeypatch.setattr("transformers.masking_utils.find_packed_sequence_indices", lambda _: None)
    loss = CriterionsFactory.build_criterion(criterion, model := MODELS[name]())
    for module in (model, getattr(loss, "reference", model)):
        module.to("meta")
    batch = tree_map_only(Tensor, lambda tensor: tensor.to("meta"), ragged())
    for given in (batch, tuple(batch)):
        loss(given).loss.backward()
    assert all(parameter.grad is not None for parameter in model.parameters())
