"""Name the class of images with a checkpoint of the imagenet recipe.

python examples/predict.py RUN/checkpoint-best.pt IMAGE...
"""

import sys
from pathlib import Path

import torch

from kfac_train.data.folder_images import CentreCrop, decoded_side, image_transform
from kfac_train.data.image_files import open_image
from kfac_train.data.tensor_images import Normalisation
from kfac_train.models.vision import build_classifier

if len(sys.argv) < 3:
    sys.exit(__doc__)
checkpoint = torch.load(sys.argv[1], map_location="cpu", weights_only=True)
classes, saved = checkpoint["classes"], checkpoint["image_model"]
model = build_classifier(saved["name"], len(classes), saved["size"]).eval()
model.load_state_dict(checkpoint["model"])
normalisation = Normalisation(saved["mean"], saved["std"])
crop = CentreCrop(*saved["crop"]) if saved.get("crop") else None
transform = image_transform(saved["size"], normalisation, saved["augmentation"], crop=crop)

for path in sys.argv[2:]:
    image = open_image(Path(path), side=decoded_side(saved["size"]))
    with torch.no_grad():
        probabilities = model(transform(image)[None])[0].softmax(0)
    print(f"{path}: {classes[probabilities.argmax()]} ({probabilities.max():.0%})")
