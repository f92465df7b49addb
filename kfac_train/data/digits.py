"""The 1,797 handwritten digits that scikit-learn ships (Alpaydin and Kaynak, UCI)."""

import torch

from kfac_train.data.examples import seeded_generator
from kfac_train.data.tensor_images import LabelledImages, Normalisation

NORMALISATION = Normalisation((0.305,) * 3, (0.376,) * 3)
TEST_IMAGES = 360


def load_digits() -> tuple[LabelledImages, LabelledImages]:
    """A fixed split into training and test images, 8 by 8, grey in three channels."""
    from sklearn import datasets  # Slow to import, and only this data set needs it.

    digits = datasets.load_digits()
    grey = torch.from_numpy(digits.images * (255 / 16)).round().to(torch.uint8)
    pixels, labels = grey[..., None].repeat(1, 1, 1, 3), torch.from_numpy(digits.target).long()
    order = torch.randperm(len(labels), generator=seeded_generator("digits"))
    train, test = order[TEST_IMAGES:], order[:TEST_IMAGES]
    return LabelledImages(pixels[train], labels[train]), LabelledImages(pixels[test], labels[test])
