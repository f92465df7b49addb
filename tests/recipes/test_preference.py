import json
import math
import shutil
from pathlib import Path

import pytest
import torch
from oracles import assert_same
from processes import checkpoints, final_weights, torchrun
from torch import nn
from toys import bigram

from kfac_train import CriterionConfig, CriterionsFactory, lm
from kfac_train.data.examples import Request
from kfac_train.data.text.pair_tokens import Pair
from kfac_train.data.text.pairs import Pairs
from kfac_train.preference import RECIPE
from kfac_train.runtime.errors import UsageError

ROWS = [
    {"prompt": f'Café, "no. {n}";\nwell?', "chosen": "yes, please", "rejected": "no"}
    for n in range(20)
]
PAIRS = [Pair([1, 2], [3, 4, 0], [2]), Pair([4], [1], [0, 3])]


def as_jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def log_prob(model, prompt, answer):
    table = model(torch.arange(5)).tolist()
    steps = zip([prompt[-1], *answer], answer)
    return sum(table[a][b] - math.log(sum(map(math.exp, table[a]))) for a, b in steps)


def softplus(x):
    return math.log(1 + math.exp(x))


@pytest.mark.parametrize("name", ["dpo", "simpo", "cpo", "orpo"])
def test_each_loss_against_its_papers_formula(name):
    options = {"simpo": {"beta": 1.5, "gamma": 0.4}, "orpo": {"odds_weight": 0.3}}
    model = bigram(5).double()
    criterion = CriterionsFactory.build_criterion(
        CriterionConfig(name, options.get(name, {"beta": 0.3})), model
    )
    reference = [[log_prob(model, p.prompt, answer) for answer in p[1:]] for p in PAIRS]
    nn.init.normal_(model[1].weight)
    expected = 0
    for pair, (ref_won, ref_lost) in zip(PAIRS, reference):
        won, lost = (log_prob(model, pair.prompt, answer) for answer in pair[1:])
        mean_won, mean_lost = won / len(pair.chosen), lost / len(pair.rejected)
        odds = [math.exp(mean) / (1 - math.exp(mean)) for mean in (mean_won, mean_lost)]
        expected += {
            "dpo": softplus(-0.3 * (won - ref_won - lost + ref_lost)),
            "simpo": softplus(0.4 - 1.5 * (mean_won - mean_lost)),
            "cpo": softplus(-0.3 * (won - lost)) - won / 4 * 2,  # 4 chosen tokens, 2 pairs.
            "orpo": 0.3 * softplus(-math.log(odds[0] / odds[1])) - mean_won,
        }[name]
    term = criterion(Pairs(PAIRS).load(Request([0, 1])))
    assert (term.loss.item(), term.count) == (pytest.approx(expected, rel=1e-12), 2)
    assert (term.summands["chosen_lengths"], term.summands["rejected_lengths"]) == (4, 3)
    chosen = sum(log_prob(model, pair.prompt, pair.chosen) for pair in PAIRS)
    assert term.summands["chosen_logps"].item() == pytest.approx(chosen)


def test_minus_infinity_at_masked_positions_in_bfloat16():
    tokens, targets = Pairs(PAIRS).load(Request([0, 1]))
    logits = torch.randn(*tokens.shape, 5).masked_fill((targets < 0)[..., None], -math.inf)
    model = nn.Embedding.from_pretrained(logits.flatten(0, 1).bfloat16(), freeze=False)
    places = torch.arange(tokens.numel()).view(tokens.shape)
    loss = CriterionsFactory.build_criterion("orpo", model)((places, targets)).loss
    loss.backward()
    assert loss.dtype == torch.float32 and loss.isfinite() and model.weight.grad.isfinite().all()


def test_it_says_what_it_understood_and_new_pairs_move_no_other(tiny_gpt2, capsys):
    def build(rows, *flags):
        Path("pairs.jsonl").write_text(as_jsonl(rows), "utf-8")
        given = RECIPE.read_flags(["--data", "pairs.jsonl", "--model", tiny_gpt2, *flags])
        task = RECIPE.build_task(RECIPE.resolve(given).options, "cpu")
        held = task.val_data
        return task, sorted(bytes(held.whole.pairs[index].prompt) for index in held.indices)

    task, held = build([row | {"source": "me"} for row in ROWS], "--val-share", "0.3")
    assert capsys.readouterr().err.count("not used: 'source'") == 1
    assert "20 of 20 pairs are usable" in task.description and "0.0% are cut" in task.description
    assert "chosen: 'yes, please<end>'" in task.description
    assert build(ROWS, "--context", "30")[0].fingerprints == task.fingerprints
    more = [row | {"rejected": "never"} for row in ROWS] + ROWS[::-1]
    changed, now_held = build(more, "--val-share", "0.3")
    assert now_held == sorted(held * 2) and changed.fingerprints != task.fingerprints
    with pytest.raises(UsageError, match="--no-download"):
        build(ROWS, "--no-download", "--model", "some/name")


def test_the_shortest_command_scores_no_question_that_it_trains_on(capsys):
    Path("a.jsonl").write_text(as_jsonl(ROWS[:8]), "utf-8")
    Path("b.jsonl").write_text(as_jsonl(ROWS[8:15]), "utf-8")
    Path("v.jsonl").write_text(as_jsonl(row | {"rejected": "none"} for row in ROWS[12:]), "utf-8")
    flags = "--data a.jsonl --data b.jsonl --width 16 --layers 1 --epochs 5 --log-dir run"
    summary = RECIPE.run(f"{flags} --val-data v.jsonl".split())
    assert (summary["val_examples"], summary["val_preference_accuracy"]) == (5, 1)
    assert "3 of 8 validation pairs have their question in training" in capsys.readouterr().err
    settings = json.loads(Path("run/config.json").read_text())
    assert (settings["model"], settings["optimizer"], settings["examples"]) == ("llama", "kfac", 15)
    with pytest.raises(UsageError, match="7 of 7 validation pairs"):
        RECIPE.run(["--data", "b.jsonl", "--val-data", shutil.copy("b.jsonl", "c.jsonl")])


def test_dpo_learns_and_resumes_with_its_first_reference(tiny_gpt2):
    Path("pairs.jsonl").write_text(as_jsonl(ROWS), "utf-8")
    flags = f"--data pairs.jsonl --model {tiny_gpt2} --max-steps 6 --checkpoint-steps 3".split()
    whole = RECIPE.run([*flags, "--log-dir", "whole"])
    assert whole["val_preference_accuracy"] == 1
    assert (whole["val_chosen_lengths"], whole["val_rejected_lengths"]) == (12, 3)
    resumed = RECIPE.run([*flags, "--log-dir", "resumed", "--resume", str(checkpoints("whole")[0])])
    assert_same(final_weights("resumed"), final_weights("whole"))
    assert resumed["val_margin"] == whole["val_margin"] > 0


def test_an_lm_checkpoint_is_tuned_under_torchrun():
    Path("pairs.jsonl").write_text(as_jsonl(ROWS[:9]), "utf-8")
    Path("text").write_text(as_jsonl(ROWS), "utf-8")
    shape = "--layers 1 --width 8 --criterion adaptive_loss"
    lm.RECIPE.run(f"--data text --max-steps 2 {shape} --log-dir lm".split())
    flags = "--data pairs.jsonl --model lm --max-steps 4 --batch-size 2 --device cpu --log-dir run"
    flags += " --split shuffled"
    torchrun(2, "-m", "kfac_train.preference", *flags.split())
    summary = json.loads(Path("run/summary.json").read_text())
    assert (summary["val_examples"], summary["val_preference_accuracy"]) == (1, 1)
