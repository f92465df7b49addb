"""Trains on the pretend device and on the CPU, and saves what happened.

The first argument is the file to write. Any others choose cases by name.
"""

import copy
import io
import sys
import traceback

import pytest
import torch
from accelerator_cases import CASES, MODELS, STAGES, UPDATERS
from optimizer_runs import use_a_low_rung
from pretend_device import DEVICE, PretendDevice, recording

from kfac_train import KFACOptimizer


class Training:
    def __init__(self, case, device):
        updater, model = case.split("/")
        torch.manual_seed(0)
        self.model, self.loss = MODELS[model]()
        self.model.to(device)
        self.device = device
        # The optimizer comes last. Our own object comes first, and may be the same one.
        self.parts = UPDATERS[updater](self.model)
        self.steps = []

    def step(self):
        generator = torch.Generator().manual_seed(self.number)
        tokens = torch.randint(23, (6, 8), generator=generator).to(self.device)
        self.loss(self.model, tokens).backward()
        with recording() as events:
            self.parts[0].step()
        self.steps.append(events)
        for part in self.parts[1:]:
            part.step()
        self.parts[-1].zero_grad()

    def train(self, numbers):
        for self.number in numbers:
            self.step()
        return self

    def save(self):
        torch.save([x.state_dict() for x in (self.model, *self.parts)], file := io.BytesIO())
        return file.getvalue()

    def load(self, content):
        states = torch.load(io.BytesIO(content), weights_only=True)
        for part, state in zip((self.model, *self.parts), states):
            part.load_state_dict(state)
        return self

    def move(self, device):
        """As one moves a model with AdamW: loading its own state moves that to the weights."""
        self.model.to(device)
        self.device = device
        self.parts[-1].load_state_dict(copy.deepcopy(self.parts[-1].state_dict()))
        return self

    def weights(self):
        return {name: value.cpu().clone() for name, value in self.model.state_dict().items()}


def run_case(case):
    first, second, third = STAGES
    result = {"initial": Training(case, "cpu").weights()}
    result["cpu"] = Training(case, "cpu").train([*first, *second, *third]).weights()

    straight = Training(case, DEVICE).train(first)
    saved = straight.save()
    result["device"] = straight.train([*second, *third]).weights()
    result["report"] = str(straight.parts[0].report())
    resumed = Training(case, DEVICE).load(saved).train([*second, *third])
    result["resumed"] = resumed.weights()
    result["steps"] = straight.steps + resumed.steps

    moved = Training(case, "cpu").load(saved)
    result["moved"] = moved.move(DEVICE).train(second).move("cpu").train(third).weights()
    return result


def check_the_device():
    """The device must notice the faults that it is there to find."""
    matrix, result = torch.ones(4, 4, device=DEVICE), {}
    faults = {
        "item": lambda: matrix.sum().item(),
        "to the host": matrix.cpu,
        "from the host": lambda: torch.tensor([1.0], device=DEVICE),
        "mask": lambda: matrix[matrix > 0],
        "gaps": lambda: torch._foreach_mul_(list(matrix.chunk(2, dim=1)), 1.0),
        "types": lambda: torch._foreach_norm([matrix, matrix.bfloat16()]),
        "strides": lambda: torch._foreach_add([matrix] * 2, [matrix.T] * 2),
        "none": lambda: torch._foreach_add([matrix] * 2, [matrix] * 2),
    }
    for name, fault in faults.items():
        with recording() as events:
            fault()
        result[name] = [kind for kind, entries in events.items() if entries]
    try:
        matrix + torch.ones(4)
    except RuntimeError as error:
        result["two devices"] = str(error)
    return result


def train_a_scalar_on_the_host():
    """It is the first parameter, so the optimizer's own counts lie beside it."""
    scale, layer = torch.nn.Parameter(torch.tensor(1.0)), torch.nn.Linear(8, 3).to(DEVICE)
    model = torch.nn.ModuleList([layer])
    model.scale = scale
    optimizer = KFACOptimizer(model, total_steps=20)
    for _ in range(4):
        optimizer.zero_grad()
        (scale * layer(torch.randn(16, 8).to(DEVICE))).square().mean().backward()
        optimizer.step()
    return scale.item()


if __name__ == "__main__":
    with PretendDevice():
        results = {"device": check_the_device(), "scalar": train_a_scalar_on_the_host()}
        for case in sys.argv[2:] or CASES:
            try:
                with pytest.MonkeyPatch.context() as monkeypatch:
                    if "low rung" in case:
                        use_a_low_rung(monkeypatch)
                    results[case] = run_case(case)
            except Exception:  # The other cases still get their verdict.
                results[case] = {"error": traceback.format_exc()}
    torch.save(results, sys.argv[1])
