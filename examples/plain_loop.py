"""KFACOptimizer in a loop of your own. It chooses the rate, the schedule and the weight decay."""

import torch
from sklearn.datasets import load_digits
from torch import nn

from kfac_train import KFACOptimizer, accuracy

torch.manual_seed(0)
pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
pixels = pixels.float() / 16

model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
steps = 300
optimizer = KFACOptimizer(model, total_steps=steps)

for _ in range(steps):
    batch = torch.randint(1500, (64,))
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(pixels[batch]), labels[batch]).backward()
    optimizer.step()

print(optimizer.report())
print(f"held-out accuracy: {accuracy(model(pixels[1500:]), labels[1500:]):.3f}")
