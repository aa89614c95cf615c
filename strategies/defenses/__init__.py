"""The defenses, one file for each paper."""

from collections.abc import Callable

from fedthorn.strategies.core.defense import Defense
from fedthorn.strategies.defenses.alignins import AlignIns
from fedthorn.strategies.defenses.fedavg import FedAvg
from fedthorn.strategies.defenses.feddlad import FedDLAD
from fedthorn.strategies.defenses.flame import Flame
from fedthorn.strategies.defenses.fltrust import FLTrust
from fedthorn.strategies.defenses.foolsgold import FoolsGold
from fedthorn.strategies.defenses.krum import Krum, MultiKrum
from fedthorn.strategies.defenses.median import Median
from fedthorn.strategies.defenses.multimetrics import MultiMetrics
from fedthorn.strategies.defenses.rlr import RobustLearningRate
from fedthorn.strategies.defenses.snowball import SnowBall
from fedthorn.strategies.defenses.thorn import Thorn
from fedthorn.strategies.defenses.trimmed_mean import TrimmedMean

DEFENSES: dict[str, Callable[..., Defense]] = {
    "thorn": Thorn,
    "fedavg": FedAvg,
    "feddlad": FedDLAD,
    "krum": Krum,
    "multi-krum": MultiKrum,
    "median": Median,
    "trimmed-mean": TrimmedMean,
    "rlr": RobustLearningRate,
    "fltrust": FLTrust,
    "foolsgold": FoolsGold,
    "flame": Flame,
    "multimetrics": MultiMetrics,
    "snowball": SnowBall,
    "alignins": AlignIns,
}
