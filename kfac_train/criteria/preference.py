"""Preference losses, for batches of (tokens, targets): the chosen rows, then the rejected."""

import copy
import hashlib
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from kfac_train.criteria.base import Criterion, CriterionConfig, CriterionsFactory, LossTerm
from kfac_train.models.language import score_tokens
from kfac_train.runtime.errors import UsageError
from kfac_train.runtime.scores import IGNORE_INDEX
from kfac_train.settings.options import NON_NEGATIVE, POSITIVE, option


class Answers(NamedTuple):
    """Each is (2, pairs): the chosen answers, and the rejected ones."""

    summed: Tensor
    averaged: Tensor
    lengths: Tensor


def answer_log_probs(model: nn.Module, batch: Any) -> Answers:
    """Each answer's log-probability, over its own tokens only."""
    _, targets = batch
    summed = score_tokens(model, batch).target.sum(-1).view(2, -1)
    lengths = (targets != IGNORE_INDEX).sum(-1).view(2, -1)
    return Answers(summed, summed / lengths.clamp_min(1), lengths)


class PreferenceCriterion(Criterion):
    """A loss for each pair, from the margin between its answers' rewards."""

    selection_metric = "preference_accuracy"
    higher_is_better = True

    def rewards(self, answers: Answers, batch: Any) -> Tensor:
        raise NotImplementedError

    def losses(self, margins: Tensor, answers: Answers) -> Tensor:
        return -F.logsigmoid(margins)

    def forward(self, batch: Any) -> LossTerm:
        answers = answer_log_probs(self.model, batch)
        chosen, rejected = self.rewards(answers, batch)
        margins = chosen - rejected
        log_probs, lengths = answers.summed.sum(1), answers.lengths.sum(1)
        return LossTerm(
            self.losses(margins, answers).sum(),
            len(margins),
            summands={
                "chosen_logps": log_probs[0],
                "rejected_logps": log_probs[1],
                "chosen_lengths": lengths[0],
                "rejected_lengths": lengths[1],
                "margin": margins.sum(),
                "preference_accuracy": (margins > 0).sum(),
                "nll": -answers.averaged[0].sum(),
            },
            counters={"num_target_elements": lengths.sum()},
        )


def _beta(default: float) -> Any:
    return option(default, "scale of the rewards", POSITIVE)


def _fingerprint(model: nn.Module) -> str:
    digest = hashlib.sha256()
    for parameter in model.parameters():
        digest.update(parameter.detach().float().cpu().contiguous().numpy().data)
    return digest.hexdigest()


@CriterionsFactory.register("dpo")
class DPO(PreferenceCriterion):
    """Rafailov et al., arXiv 2305.18290. The reference is the model as it is when this is built."""

    @dataclass(frozen=True)
    class Options:
        beta: float = _beta(0.1)

    def __init__(self, config: CriterionConfig, model: nn.Module) -> None:
        super().__init__(config, model)
        self.reference = copy.deepcopy(self.base_model).eval().requires_grad_(False)
        self._reference_id = _fingerprint(self.reference)

    def rewards(self, answers: Answers, batch: Any) -> Tensor:
        with torch.no_grad():
            reference = answer_log_probs(self.reference, batch)
        return self.options.beta * (answers.summed - reference.summed)

    def state_dict(self) -> dict[str, Any]:
        return {"reference_sha256": self._reference_id}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state.get("reference_sha256", self._reference_id) != self._reference_id:
            raise UsageError(
                "--model has other weights than the reference that this run began with"
            )


@CriterionsFactory.register("simpo")
class SimPO(PreferenceCriterion):
    """Meng et al., arXiv 2405.14734: length-averaged rewards, and a margin to beat."""

    @dataclass(frozen=True)
    class Options:
        beta: float = _beta(2.0)
        gamma: float = option(1.0, "margin that the rewards should reach", NON_NEGATIVE)

    def rewards(self, answers: Answers, batch: Any) -> Tensor:
        return self.options.beta * answers.averaged

    def losses(self, margins: Tensor, answers: Answers) -> Tensor:
        return -F.logsigmoid(margins - self.options.gamma)


@CriterionsFactory.register("cpo")
class CPO(PreferenceCriterion):
    """Xu et al., arXiv 2401.08417: DPO with a uniform reference, plus the chosen answer's NLL."""

    @dataclass(frozen=True)
    class Options:
        beta: float = _beta(0.1)
        nll_weight: float = option(1.0, "weight of the chosen answer's NLL", NON_NEGATIVE)
        nll_reduction: Literal["sum", "mean"] = option(
            "mean", "average that NLL over a batch's chosen tokens, as CPO's code does, or sum it"
        )

    def rewards(self, answers: Answers, batch: Any) -> Tensor:
        return self.options.beta * answers.summed

    def losses(self, margins: Tensor, answers: Answers) -> Tensor:
        nll = -answers.summed[0]
        if self.options.nll_reduction == "mean":
            nll = nll / answers.lengths[0].sum().clamp_min(1) * len(nll)
        return self.options.nll_weight * nll - F.logsigmoid(margins)


@CriterionsFactory.register("orpo")
class ORPO(PreferenceCriterion):
    """Hong et al., arXiv 2403.07691: the chosen answer's mean NLL, plus an odds-ratio term."""

    @dataclass(frozen=True)
    class Options:
        odds_weight: float = option(0.1, "weight of the odds-ratio term (λ)", NON_NEGATIVE)

    def rewards(self, answers: Answers, batch: Any) -> Tensor:
        log_probs = answers.averaged.clamp_max(-1e-7)  # Certainty has infinite odds.
        return log_probs - torch.log(-torch.expm1(log_probs))

    def losses(self, margins: Tensor, answers: Answers) -> Tensor:
        return -answers.averaged[0] - self.options.odds_weight * F.logsigmoid(margins)
