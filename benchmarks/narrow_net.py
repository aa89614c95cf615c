"""A network with no wide layer, in which a backdoor has little unused room to hide."""

from torch import nn


def narrow_net(input_shape: tuple[int, ...], classes: int) -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs in ((input_shape[0], 16), (16, 32), (32, 64)):
        layers += [nn.Conv2d(inputs, outputs, 3, 2, 1), nn.BatchNorm2d(outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, classes))
