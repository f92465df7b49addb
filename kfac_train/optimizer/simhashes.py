"""Hashes that are nearly equal for two augmented copies of one example.

A SimHash (Charikar, 2002) has the signs of fixed random projections of some features, so the share
of bits in which two differ estimates the angle between those features. An example has up to two.
They are packed into small whole numbers, which floats hold exactly. Zeros stand for no SimHash.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from kfac_train.curvature.batching import true_float32
from kfac_train.optimizer.hashes import are_images, has_many_colours, random_integers, scrambled

VIEWS, WORDS, WORD_BITS = 2, 4, 16
BITS = WORDS * WORD_BITS
# Longer features are folded to this length before they are projected.
FOLDED = 256
# A longer vector is read at about this many evenly spaced values.
MAX_VALUES = 1 << 15
# No value counts as more than this many times its vector's mean size.
MAX_SPIKE = 3.0
# An image is shrunk to at most this side.
THUMBNAIL_SIDE = 12
# Colours of standardised pixels are alike within about a third in brightness, and a ninth in hue.
SHARPNESS, WAVES = 3.0, 32
# A text's features are the counts of its n-grams of this length.
GRAM = 4
# A shorter row of integers more likely holds ids than a text.
MIN_TEXT = 16


def _random_matrix(rows: int, columns: int, device: torch.device) -> Tensor:
    """It is the same on every device and in every run, with entries of variance 1."""
    signed = random_integers(rows * columns, device) << 1  # Their top bit is always 0.
    return signed.view(rows, columns).float() * (math.sqrt(3) * 2.0**-63)


def _packed_signs(features: Tensor) -> Tensor:
    if (length := features.shape[1]) > FOLDED:
        features = features * _random_matrix(1, length, features.device).sign()
        features = F.pad(features, (0, -length % FOLDED)).view(len(features), -1, FOLDED).sum(1)
    bits = features @ _random_matrix(features.shape[1], BITS, features.device) > 0
    places = torch.arange(WORD_BITS, device=features.device)
    return (bits.view(-1, WORDS, WORD_BITS).long() << places).sum(2)


def signs_of(words: Tensor) -> Tensor:
    """From (examples, VIEWS × WORDS) to (VIEWS, examples, BITS), with entries of ±1."""
    # A bit is set if the number, shifted right past it, has a fraction of over a half.
    places = (2 << torch.arange(WORD_BITS, device=words.device)).to(words.dtype).reciprocal()
    signs = ((words[:, :, None] + 0.5) * places).frac_().sub_(0.5).sign_()
    return signs.view(-1, VIEWS, BITS).transpose(0, 1)


def _of_images(images: Tensor) -> list[Tensor]:
    """A symmetric thumbnail survives flips, noise and recolouring, and colours survive crops."""
    sides = [min(side, THUMBNAIL_SIDE) for side in images.shape[2:]]
    # Adaptive pooling would do both at once, but MPS lacks it for most sizes.
    small = F.avg_pool2d(images.float(), [n // own for n, own in zip(images.shape[2:], sides)])
    small = F.interpolate(small, sides, mode="bilinear")
    pixels, centred = small.flatten(2), small - small.mean((2, 3), keepdim=True)
    thumbnails = (centred + centred.flip(3))[..., : (sides[1] + 1) // 2].flatten(1)
    # These are random Fourier features (Rahimi and Recht, 2007) of each pixel's colour.
    waves = _random_matrix(pixels.shape[1] + 1, WAVES, images.device)
    phases, grey = math.pi / math.sqrt(3) * waves[0], waves[1:].mean(0)
    waves = SHARPNESS * (grey + SHARPNESS * (waves[1:] - grey))
    colours = (pixels.mT @ waves).add_(phases).cos_().sum(1)
    # Different drawings or game boards have the same colours.
    return [thumbnails, colours * has_many_colours(images)[:, None]]


def _of_vectors(rows: Tensor) -> Tensor:
    """Large values are clipped, or all rows with one spike in the same place would be alike."""
    rows = rows[:, :: (rows.shape[1] // MAX_VALUES) | 1].float()
    bound = MAX_SPIKE * rows.abs().mean(1, keepdim=True)
    return rows.clamp(-bound, bound)


def _of_texts(tokens: Tensor) -> Tensor:
    """Windows that overlap share their counts. A padded text is a document, and is left out."""
    grams = tokens.long().unfold(1, GRAM, 1) * random_integers(GRAM, tokens.device)
    grams = scrambled(grams.sum(2))
    signs = (grams << 1).sign()
    counts = grams.new_zeros(len(grams), FOLDED).scatter_add_(1, grams % FOLDED, signs)
    is_window = (tokens[:, 0] != tokens[:, 1]) & (tokens[:, -1] != tokens[:, -2])
    return counts.float() * is_window[:, None]


def simhashes_of(inputs: Tensor) -> Tensor:
    """Shaped (examples, VIEWS × WORDS)."""
    words = torch.zeros(len(inputs), VIEWS, WORDS, dtype=torch.float32, device=inputs.device)
    with true_float32():
        if are_images(inputs):
            views = _of_images(inputs)
        elif inputs.is_floating_point():
            views = [_of_vectors(inputs.reshape(len(inputs), -1))]
        elif inputs.ndim == 2 and inputs.shape[1] >= MIN_TEXT and not inputs.is_complex():
            views = [_of_texts(inputs)]
        else:
            views = []
        for index, features in enumerate(views):
            words[:, index] = _packed_signs(features)
    return words.flatten(1)
