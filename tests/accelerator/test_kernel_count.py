import pytest
import torch
from budget import count

MATRIX = torch.ones(4, 6)


@pytest.mark.parametrize(
    ("targets", "sources", "kernels"),
    [
        (MATRIX.clone().chunk(2), MATRIX.chunk(2), 1),
        ([part.T for part in MATRIX.clone().chunk(2)], [part.T for part in MATRIX.chunk(2)], 1),
        (MATRIX.clone().chunk(3, dim=1), MATRIX.chunk(3, dim=1), 3),
        (MATRIX.clone().chunk(2), MATRIX.bfloat16().chunk(2), 2),
        (MATRIX.clone().chunk(2), [torch.ones(())] * 2, 2),
        (MATRIX.clone().chunk(2), [torch.ones(6, 2).T] * 2, 2),
    ],
)
def test_a_slow_foreach_call_counts_a_kernel_for_each_tensor(targets, sources, kernels):
    with count() as budget:
        torch._foreach_add_(targets, sources)
    assert budget.operations == kernels


def test_a_copy_between_types_is_one_kernel():
    targets, sources = MATRIX.clone().chunk(2), MATRIX.bfloat16().chunk(2)
    with count() as budget:
        torch._foreach_copy_(targets, sources)
    assert budget.operations == 1
