"""The CIFAR ResNets of He et al. (arXiv 1512.03385, section 4.2).

Subsampling and averaging are by `avg_pool2d`, whose gradient stays channels-last. That of a slice
or a mean does not, which slows the operations before it.
"""

from torch import Tensor, nn
from torch.nn import functional as F

DEPTHS = {f"resnet{depth}": depth for depth in (8, 20, 32, 44, 56, 110)}


def _convolution(inputs: int, outputs: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)


class ResidualBlock(nn.Module):
    """Two convolutions beside a shortcut that subsamples and pads, and so has no parameters."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.padding = (outputs - inputs) // 2
        self.conv1 = _convolution(inputs, outputs, stride=2 if self.padding else 1)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = _convolution(outputs, outputs)
        self.bn2 = nn.BatchNorm2d(outputs)

    def forward(self, x: Tensor) -> Tensor:
        out = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_()))
        if self.padding:
            x = F.pad(F.avg_pool2d(x, 1, 2), (0, 0, 0, 0, self.padding, self.padding))
        return out.add_(x).relu_()


class CifarResNet(nn.Module):
    """Attribute names are those of kfac-pytorch's example, so that its weights load."""

    def __init__(self, depth: int, num_classes: int = 10) -> None:
        super().__init__()

        def stage(inputs: int, width: int) -> nn.Sequential:
            first = ResidualBlock(inputs, width)
            return nn.Sequential(
                first, *(ResidualBlock(width, width) for _ in range((depth - 8) // 6))
            )

        self.conv1 = _convolution(3, 16)
        self.bn1 = nn.BatchNorm2d(16)
        self.layer1 = stage(16, 16)
        self.layer2 = stage(16, 32)
        self.layer3 = stage(32, 64)
        self.linear = nn.Linear(64, num_classes)

    def forward(self, x: Tensor) -> Tensor:
        x = self.layer3(self.layer2(self.layer1(self.bn1(self.conv1(x)).relu_())))
        return self.linear(F.avg_pool2d(x, x.shape[2:]).flatten(1))
