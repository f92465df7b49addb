"""What a few vectors of a model's output, and the gradient at them, say about it as logits.

The last two axes count vectors and their values. Any axes before them count separate samples.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

# Logits explain at least the first share of the variance of their gradient's logarithm, or else
# their gradients sum to less than the second share of their sizes.
CLOSE_FIT, IMBALANCE = 0.6, 0.1
# A logit this far below its vector's highest is as good as masked.
LOGIT_RANGE = 30.0
# A sum that must cancel is below this share of its terms' 2-norm, even in 16 bits.
CANCELLED = 0.01
# The gradient does not show a contrastive loss's temperature, so it is taken to be the usual 0.1.
COSINE_SLOPE = 20.0
# A likelihood has less than this share of its gradient in vectors that lower their target.
REVERSED_SHARE = 0.1
# Between these mean cosines of its examples' gradients, a batch has too few labels to show a prior.
FEW_LABELS = 0.1, 0.4


def _total(x: Tensor) -> Tensor:
    return x.sum((-2, -1), keepdim=True)


def _fit_of_logs(values: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
    """The slope of the positive gradients' logarithm over the values, and whether it fits."""
    logs = grad.where(is_wrong := grad > 0, 1).log()
    count = _total(is_wrong)
    x, y = ((v - _total(v * is_wrong) / count) * is_wrong for v in (values, logs))
    slope = (covariance := _total(x * y)) / _total(x.square())
    return slope, slope * covariance > CLOSE_FIT * _total(y.square())


def _is_balanced(grad: Tensor) -> Tensor:
    imbalance = _total(grad.sum(-1, keepdim=True).abs())
    return (imbalance < IMBALANCE * _total(grad.abs())) & (grad.shape[-2] > 1)


def _ignores_lengths(values: Tensor, grad: Tensor) -> Tensor:
    """Whether each vector's gradient is at right angles to it, as under a cosine similarity."""
    terms = values * grad
    along = _total(terms.sum(-1, keepdim=True).square())
    return (along < CANCELLED**2 * _total(terms.square())) & (grad.shape[-2] > 1)


def slope_of_logits(values: Tensor, grad: Tensor) -> Tensor:
    """About the factor by which the loss multiplies the values to make logits, or else 0.

    Under a cross-entropy, a wrong class's gradient is its probability, so the gradient's logarithm
    rises with the logit. A regression's error may rise with its output too, but loosely, and does
    not sum to zero as a softmax's does. A softmax ignores the mean of a vector, and a sigmoid for
    each label does not. A loss of cosines counts as one of logits, as a contrastive loss is.
    """
    of_softmax, is_softmax = _fit_of_logs(values - values.mean(-1, keepdim=True), grad)
    is_softmax |= _is_balanced(grad)
    # Where a model gives the lead of the right item over a wrong one, no gradient is positive.
    side = torch.where(_total(grad > 0) > 0, 1, -1)
    of_sigmoid, is_sigmoid = _fit_of_logs(F.logsigmoid(values * side), grad * side)
    slope = of_softmax.where(is_softmax, 0).fmax(of_sigmoid.where(is_sigmoid, 0))
    slope = slope.nan_to_num(0, 1, 0).clamp_min(0)
    return slope.masked_fill(_ignores_lengths(values, grad), COSINE_SLOPE)[..., 0, 0]


def _shows_prior(grad: Tensor) -> Tensor:
    """From 0 to 1. A fair sample's gradients cancel, and those of a batch of one class agree."""
    grad = (grad if grad.shape[-2] > 1 else grad.mT) / _total(grad.abs())
    own = _total(squares := grad.square().sum(-1, keepdim=True))
    products = _total(grad.sum(-2, keepdim=True).square()) - own
    cosine = (products / (_total(squares.sqrt()).square() - own)).nan_to_num(0, 0, 0)
    return ((FEW_LABELS[1] - cosine) / (FEW_LABELS[1] - FEW_LABELS[0])).clamp(0, 1)


def margin_of(values: Tensor, grad: Tensor) -> Tensor:
    """−Σ g z / Σ |g|, which is how far the right logits z lead those that the model expects.

    It is 0 for a model that is calibrated on these examples. Each class's mean logit is taken out,
    as a prior is not learned by heart. In a batch of one or two classes that mean is the lead
    itself, and is left in. A lone vector holds one logit of each example.

    It is NaN unless the loss is a likelihood. A preference or a reward also lowers some targets,
    and then the margin says nothing about calibration.
    """
    values = values.maximum(values.amax(-1, keepdim=True) - LOGIT_RANGE)
    axis = -2 if values.shape[-2] > 1 else -1
    # Each logit is compared with the mean of the others, so the batch's size does not matter.
    count = values.shape[axis]
    centred = (values - values.mean(axis, keepdim=True)) * (count / max(1, count - 1))
    # Gradients also agree where the mean is wrong, which is no lead and is still taken out.
    of_means = _total(grad * (centred - values)).clamp_min(0) * (1 - _shows_prior(grad))
    size = _total(sizes := grad.abs().sum(-1, keepdim=True))
    is_reversed = grad.amax(-1, keepdim=True) > (1 + IMBALANCE) * -grad.amin(-1, keepdim=True)
    is_other = _is_balanced(grad) & (_total(sizes * is_reversed) > REVERSED_SHARE * size)
    return ((of_means - _total(grad * centred)) / size).masked_fill(is_other, torch.nan)[..., 0, 0]
