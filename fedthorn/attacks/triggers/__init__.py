"""Triggers: the changes to an input that a backdoor responds to."""

from fedthorn.attacks.trigger import Trigger
from fedthorn.config.specs import Catalog, build
from fedthorn.errors import InputError

_CLASSES = {
    "square": "patterns:Square",
    "cross": "patterns:Cross",
    "patch": "patterns:Patch",
    "blend": "patterns:Blend",
    "sig": "patterns:Sig",
    "warp": "warp:Warp",
    "frequency": "patterns:Frequency",
    "a3fl": "a3fl:A3fl",
    "iba": "iba:Iba",
    "word": "words:Word",
    "sentence": "words:Sentence",
    "word-pair": "words:WordPair",
    "columns": "columns:Columns",
    "pulse": "signals:Pulse",
    "tone": "signals:Tone",
    "edge-case": "edge_case:EdgeCase",
    "adaptive": "adaptive:Adaptive",
}
TRIGGERS = Catalog.under(__name__, _CLASSES)


def make_trigger(spec: str) -> Trigger:
    trigger = build("trigger", spec, TRIGGERS)
    if not isinstance(trigger, Trigger):
        raise InputError(f"The trigger '{spec}' must be a subclass of fedthorn.Trigger.")
    return trigger
