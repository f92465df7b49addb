"""Name the class of images with a run of the cifar or the imagenet recipe.

python examples/predict.py RUN IMAGE...
"""

import sys

from kfac_train import predict_images

if len(sys.argv) < 3:
    sys.exit(__doc__)
predictions = predict_images(sys.argv[1], sys.argv[2:])
for prediction in predictions:
    if prediction.error:
        print(prediction.error, file=sys.stderr)
    else:
        print(f"{prediction.file}: {prediction.label} ({prediction.probability:.0%})")
sys.exit(any(prediction.error for prediction in predictions))
