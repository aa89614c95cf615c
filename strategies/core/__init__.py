"""What a defense or a stage is written against, and the pipeline that joins them."""

from fedthorn.strategies.core.defense import (
    MAJORITY,
    Defense,
    Outcome,
    by_weight,
    mean_of,
    unjudged,
)
from fedthorn.strategies.core.knowledge import Probe
from fedthorn.strategies.core.layout import Layout, Model
from fedthorn.strategies.core.stage import Effect, Round, Stage
from fedthorn.strategies.core.state import State
from fedthorn.strategies.core.updates import Updates
from fedthorn.strategies.core.verdicts import Status, Verdict

__all__ = [
    "MAJORITY",
    "Defense",
    "Effect",
    "Layout",
    "Model",
    "Outcome",
    "Probe",
    "Round",
    "Stage",
    "State",
    "Status",
    "Updates",
    "Verdict",
    "by_weight",
    "mean_of",
    "unjudged",
]
