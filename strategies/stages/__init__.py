"""The steps that can come before or after a defense's rule, one file for each."""

from collections.abc import Callable

from fedthorn.strategies.core.stage import Stage
from fedthorn.strategies.stages.arc import AdaptiveClip
from fedthorn.strategies.stages.bucketing import Bucketing
from fedthorn.strategies.stages.cap import Cap
from fedthorn.strategies.stages.clip import Clip
from fedthorn.strategies.stages.forget import Forget
from fedthorn.strategies.stages.momentum import Momentum
from fedthorn.strategies.stages.nnm import NeighbourMixing

STAGES: dict[str, Callable[..., Stage]] = {
    "cap": Cap,
    "clip": Clip,
    "arc": AdaptiveClip,
    "bucketing": Bucketing,
    "nnm": NeighbourMixing,
    "forget": Forget,
    "momentum": Momentum,
}
