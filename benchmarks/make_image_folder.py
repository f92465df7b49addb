"""Write a few CIFAR-10 images as class folders, OUTPUT/train and OUTPUT/val, to fine-tune on."""

import argparse
from pathlib import Path

from PIL import Image

from kfac_train.data.cifar import load_cifar


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_dir", type=Path)
    parser.add_argument("output", type=Path)
    options = parser.parse_args()
    splits = load_cifar("cifar10", options.data_dir, False)
    for name, count, (pixels, labels) in zip(("train", "val"), (640, 1000), splits):
        for number in range(count):
            path = options.output / name / str(labels[number].item()) / f"{number}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels[number].numpy()).save(path)


if __name__ == "__main__":
    main()
