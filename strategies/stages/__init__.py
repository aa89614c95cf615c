"""The steps that can come before or after a defense's rule, one file for each."""

from collections.abc import Callable

from fedthorn.strategies.core.stage import Stage
from fedthorn.strategies.stages.cap import Cap
from fedthorn.strategies.stages.clip import Clip
from fedthorn.strategies.stages.forget import Forget
from fedthorn.strategies.stages.momentum import Momentum

STAGES: dict[str, Callable[..., Stage]] = {
    "cap": Cap,
    "clip": Clip,
    "forget": Forget,
    "momentum": Momentum,
}
