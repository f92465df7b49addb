"""SGD with the KFAC preconditioner: one line attaches it, and one steps it."""

import torch
from sklearn.datasets import load_digits
from torch import nn

from kfac_train import KFAC, accuracy

torch.manual_seed(0)
pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
pixels = pixels.float() / 16

model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
steps = 150
scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, steps)
preconditioner = KFAC(model, optimizer)
print(preconditioner.report())

for _ in range(steps):
    batch = torch.randint(1500, (64,))
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(pixels[batch]), labels[batch]).backward()
    preconditioner.step()
    optimizer.step()
    scheduler.step()

print(f"held-out accuracy: {accuracy(model(pixels[1500:]), labels[1500:]):.3f}")
