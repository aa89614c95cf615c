"""Fixed features of signals."""

from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from fedthorn.detectors.second_opinion.features import Features

_KERNELS, _SIDE, _LEVELS, _PARTS = 16, 9, 5, 2
_LONGEST, _OUTLINE, _FARTHEST, _NOISE = 2048, 96, 3.0, 3.0
_VALUES, _ARTEFACTS, _DIRECTIONS, _TOLERANCE = 2_000_000, 256, 96, 1e-3
_QUANTILES = (0.1, 0.35, 0.65, 0.9)


class Waves(Features):
    """How often random filters pass some thresholds, at several time scales, and a coarse outline.

    A short trigger can change only the few samples that it covers.

    After Dempster et al., MiniRocket, 2021, with soft thresholds and averaging for dilation.
    """

    kind = "signals"
    shape: Tensor
    centre: Tensor
    scale: Tensor
    kernels: Tensor
    thresholds: Tensor
    sharpness: Tensor
    artefacts: Tensor

    @classmethod
    def of(cls, signals: NDArray[Any]) -> Self:
        """For (N, channels, ...). The scales and thresholds come from these examples alone."""
        some = signals[:: signals.size // _VALUES + 1]
        some = some.reshape(*some.shape[:2], -1)
        rng, channels = np.random.default_rng(0), some.shape[1]
        # Each filter is smooth, and reads about three channels.
        kernels = rng.normal(size=(_LEVELS, _KERNELS, channels, _SIDE)).cumsum(axis=-1)
        kernels[:, ::2] = np.diff(kernels[:, ::2], prepend=0)
        ranks = rng.random(kernels.shape[:3]).argsort().argsort()
        kernels = (kernels - kernels.mean(axis=-1, keepdims=True)) * (ranks < 3)[..., None]
        known = {
            "shape": np.array(signals.shape[1:]),
            "centre": some.mean(axis=(0, 2))[:, None],
            "scale": 1 / (some.std(axis=(0, 2))[:, None] + 1e-20),
            "kernels": kernels,
        }
        plain = cls(**known)
        levels = plain._filtered(plain._scaled(torch.tensor(some)))
        found = [level.transpose(0, 1).flatten(1).numpy() for level in levels]
        thresholds = np.array([np.quantile(level, _QUANTILES, axis=1).T for level in found])
        # In a band that the examples leave empty, a faint tone would otherwise change everything.
        floors = _NOISE * np.sqrt(np.square(kernels).sum(axis=(2, 3)))[: len(found), :, None]
        sharpness = 10 / (np.ptp(thresholds, axis=2, keepdims=True) + floors)
        known |= {"thresholds": thresholds, "sharpness": sharpness}
        return cls(**known, artefacts=cls(**known)._artefacts(some, rng))

    def _artefacts(self, signals: NDArray[Any], rng: np.random.Generator) -> NDArray[Any]:
        """The directions in which random jumps and hum move the features, to be damped.

        For a linear head, that is much like training on such artefacts.
        """
        count = int(np.clip(_VALUES // signals[0].size, 16, _ARTEFACTS))
        clean = self._scaled(torch.tensor(signals[rng.integers(len(signals), size=count)]))
        time = np.arange(length := clean.shape[2])
        place, width, height, period, phase = rng.random((5, count, 1, 1))
        is_hit = np.abs(time - place * length) <= 1 + width * length / 20
        jumped = np.where(is_hit, (8 * height - 4).clip(-_FARTHEST, _FARTHEST), clean)
        humming = clean.numpy() + 0.5 * height * np.sin(2 * np.pi * (time / 2 / 16**period + phase))
        changed = torch.tensor(np.where(np.arange(count)[:, None, None] % 4, jumped, humming))
        features = self._features(clean)
        changes = (self._features(changed.float()) - features).double().numpy() / np.sqrt(count)
        _, sizes, directions = np.linalg.svd(changes, full_matrices=False)
        usual = _TOLERANCE * float(features.var(dim=0).sum()) + 1e-12
        damping = 1 - 1 / np.sqrt(1 + sizes**2 / usual)
        return np.asarray(np.sqrt(damping)[:, None] * directions)[:_DIRECTIONS]

    def input_shape(self, width: int) -> tuple[int, ...]:
        return tuple(self.shape.tolist())

    def forward(self, signals: Tensor) -> Tensor:
        features = self._features(self._scaled(signals))
        return features - features @ self.artefacts.T @ self.artefacts

    def _features(self, scaled: Tensor) -> Tensor:
        shares = []
        for level, found in enumerate(self._filtered(scaled)):
            over = found[:, :, None] - self.thresholds[level, :, :, None]
            passes = (over * self.sharpness[level, :, :, None]).clamp(-1, 1)
            shares += [_means(passes.flatten(1, 2), _PARTS)]
        outline = _means(scaled, max(1, _OUTLINE // scaled.shape[1]))
        # The filters are blind to a channel's level. The outline is noise unless signals align.
        levels = _means(scaled, _PARTS)
        return torch.cat([*shares, 2 * levels.tanh(), 0.25 * outline.tanh()], dim=1)

    def _scaled(self, signals: Tensor) -> Tensor:
        scaled = (signals.flatten(2).float() - self.centre) * self.scale
        scaled = scaled.nan_to_num().clamp(-_FARTHEST, _FARTHEST)
        return functional.avg_pool1d(scaled, -(-scaled.shape[2] // _LONGEST))

    def _filtered(self, signals: Tensor) -> list[Tensor]:
        found, step = [], 3 if signals.shape[2] > _LONGEST // 4 else 2
        for level in range(_LEVELS):
            padded = functional.pad(signals, (_SIDE // 2,) * 2, "replicate")
            # An odd stride meets no period of a power of two at one phase alone.
            stride = 1 + 2 * (signals.shape[2] // 256)
            found.append(functional.conv1d(padded, self.kernels[level], stride=stride))
            if signals.shape[2] < _SIDE:
                break
            signals = functional.avg_pool1d(signals, step)
        return found


def _means(signals: Tensor, parts: int) -> Tensor:
    return functional.adaptive_avg_pool1d(signals, min(parts, signals.shape[2])).flatten(1)
