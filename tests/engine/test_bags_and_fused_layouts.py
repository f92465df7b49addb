"""`EmbeddingBag` is an embedding and a pooling. A fused projection is cut only into slices."""

import pytest
import torch
from oracles import attach, solved, wavy
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from kfac_train import KFACOptimizer
from kfac_train.curvature.layers.discovery import discover
from kfac_train.curvature.layers.fused import output_pieces

TOKENS = torch.tensor([3, 1, 1, 0, 6, 2, 5, 3, 0])
BAGS = torch.tensor([0, 0, 0, 0, 2, 2, 3, 3, 3])  # Bag 1 is empty.
OFFSETS, WEIGHTS = torch.tensor([0, 4, 4, 6]), torch.linspace(0.5, 2, 9).double()
# The module's keywords, the call's arguments, each token's bag, and its share of that bag.
CASES = {
    "rows": ({}, (TOKENS.view(3, 3),), torch.arange(9) // 3, torch.full((9,), 1 / 3)),
    "mean": ({}, (TOKENS, OFFSETS), BAGS, 1 / BAGS.bincount()[BAGS]),
    "sparse": ({"mode": "sum", "sparse": True}, (TOKENS.int(), OFFSETS.int()), BAGS, 1 + 0 * BAGS),
    "weighted": ({"mode": "sum"}, (TOKENS, OFFSETS, WEIGHTS), BAGS, WEIGHTS),
    "last offset": (
        {"mode": "sum", "include_last_offset": True},
        (TOKENS, torch.tensor([0, 4, 4, 6, 9])),
        BAGS,
        1 + 0 * BAGS,
    ),
    "padding": ({"padding_idx": 0}, (TOKENS, OFFSETS), BAGS, (TOKENS != 0) / (3 - BAGS.sign())),
}


class Table(nn.Module):
    def __init__(self, run, table=None):
        super().__init__()
        self.run, self.table = run, table or nn.Parameter(torch.randn(7, 4))

    def forward(self, *args):
        return self.run(self.table, *args)


def update_of(model, *args):
    model.double().load_state_dict(
        {name: torch.arange(28.0).view(7, 4).sin() for name in model.state_dict()}
    )
    preconditioner = attach(model, method="eigen", damping=0.05, step_control="none")
    wavy(model(*args)).backward()
    preconditioner.step(num_terms=4)
    return next(model.parameters()).grad.to_dense()


@pytest.mark.parametrize("how", ["module", "function"])
@pytest.mark.parametrize("case", CASES)
def test_a_bag_gets_the_update_of_lookups_that_are_pooled(case, how):
    keywords, args, bags, shares = CASES[case]
    pooling = F.one_hot(bags).T * shares.double()
    if how == "module":
        model = nn.EmbeddingBag(7, 4, **keywords)
        oracle = Table(lambda table: pooling @ table(TOKENS), nn.Embedding(7, 4))
    else:
        named = keywords | dict(zip(("offsets", "per_sample_weights"), args[1:]))
        model = Table(lambda table, tokens, *_: F.embedding_bag(tokens, table, **named))
        oracle = Table(lambda table: pooling @ F.embedding(TOKENS, table))
    assert_close(update_of(model, *args), update_of(oracle), rtol=1e-5, atol=1e-6)


def test_a_compiled_bag_gives_the_same_samples():
    model = Table(lambda table, x: table(x, offsets=OFFSETS), nn.EmbeddingBag(7, 4)).double()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    eager = solved(model, lambda: wavy(model(TOKENS)))
    assert_close(solved(model, lambda: wavy(compiled(TOKENS))), eager)


def test_a_state_of_version_0_2_which_has_no_bag_loads():
    model = nn.Sequential(nn.EmbeddingBag(7, 4), nn.Linear(4, 2))
    preconditioner = attach(model)
    wavy(model(TOKENS.view(3, 3))).backward()
    preconditioner.step()
    state = preconditioner.state_dict()
    del state["layers"]["0"]
    preconditioner.load_state_dict(state)
    assert_close(
        preconditioner.state_dict()["layers"]["1"]["factors"], state["layers"]["1"]["factors"]
    )


@pytest.mark.parametrize("mode", ["mean", "sum", "max"])
def test_a_bag_learns_as_well_as_an_embedding_and_a_pooling(mode):
    def final_loss(first, seed):
        torch.manual_seed(seed)
        model = nn.Sequential(first(), nn.Linear(8, 8))
        teacher, optimizer = torch.randn(100, 8), KFACOptimizer(model, total_steps=60)
        for _ in range(60):
            tokens = torch.randint(100, (128, 3))
            optimizer.zero_grad()
            (loss := F.mse_loss(model(tokens), teacher[tokens].mean(1))).backward()
            optimizer.step()
        return loss.item()

    pool = {"mean": torch.mean, "sum": torch.sum, "max": torch.amax}[mode]
    makers = [
        lambda: Table(lambda table, x: pool(table(x), 1), nn.Embedding(100, 8)),
        lambda: nn.EmbeddingBag(100, 8, mode=mode),
    ]
    pooled, bagged = (sum(final_loss(make, seed) for seed in range(8)) for make in makers)
    assert bagged < 1.4 * pooled  # One run's loss varies by about 40%.


SIZES = {"vocab_size": 11, "hidden_size": 16, "num_attention_heads": 4, "num_hidden_layers": 1}
# For each of transformers' models, the pieces of its one fused weight. Its source has the layout.
LAYOUTS = [
    ("gpt_neox", {}, None),
    ("bloom", {}, None),
    ("persimmon", {}, None),
    ("falcon", {"new_decoder_architecture": True, "num_kv_heads": 2}, None),
    ("codegen", {}, None),
    ("gpt_bigcode", {"multi_query": False}, None),
    ("gpt_bigcode", {"multi_query": True}, [16, 4, 4]),
    ("gpt2", {}, [16, 16, 16]),
]


@pytest.mark.parametrize(("name", "settings", "pieces"), LAYOUTS)
def test_a_projection_that_alternates_by_head_stays_whole(name, settings, pieces):
    from transformers import AutoConfig, AutoModel

    with torch.device("meta"):
        model = AutoModel.from_config(AutoConfig.for_model(name, **SIZES, **settings))
    layers = discover(model, (), join_bias=False, split_fused=True).layers
    assert [layer.outputs for layer in layers if layer.piece] == (pieces or [])
    assert list(output_pieces(model).values()) == ([pieces] if pieces else [])


@pytest.mark.parametrize("head_first", [False, True])
def test_timms_switch_is_followed(head_first):
    from timm.models.maxxvit import AttentionCl

    pieces = output_pieces(AttentionCl(16, dim_head=8, head_first=head_first))
    assert list(pieces.values()) == ([] if head_first else [[16, 16, 16]])
