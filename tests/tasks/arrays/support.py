import numpy as np


def waves(count=240, seed=0, length=48):
    """Two channels in unlike units. The class is the first one's frequency."""
    rng = np.random.default_rng(seed)
    fast, time = rng.random(count) < 0.5, np.arange(length) / length
    phases = 2 * np.pi * (np.where(fast, 7, 3)[:, None] * time + rng.random((count, 1)))
    inputs = rng.normal(0, 0.3, (count, 2, length))
    inputs[:, 0] += np.sin(phases) * (height := rng.uniform(1, 3, count))[:, None]
    return {
        "inputs": inputs * [[300], [0.01]] + [[2000], [0]],
        "labels": np.where(fast, "Fast", "slow"),
        "height": 10 * height,
        "findings": np.c_[fast, height > 2],
    }


def saved(path, arrays=None, **changed):
    np.savez(path, **(waves() if arrays is None else arrays) | changed)
    return path


def in_files_order(input_shape, num_classes):
    """A module that fails unless it gets its channels last."""
    from torch import nn

    assert input_shape == (48, 2)
    return nn.Sequential(nn.Linear(2, 4), nn.Flatten(), nn.Linear(4 * 48, num_classes))
