"""The rules of the ablation: `thorn` built up a part at a time, without a part, and with others."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np

from fedthorn.strategies.core import Effect, Round, Stage, Updates
from fedthorn.strategies.numerics.geometry import fence, flipped

SIGNS = ("lone", "spiky", "allied", "twin", "contrary", "long")
_THORN = "fedthorn.strategies.defenses.thorn"


class Rule(NamedTuple):
    """`patched` names a function of `thorn`, and what stands in for it."""

    defense: Any
    patched: tuple[str, Any] | None = None

    def in_force(self) -> AbstractContextManager[object]:
        return patch(*self.patched) if self.patched else nullcontext()


class Flip(Stage):
    """Negates the values that lie over one interquartile range outside their quartiles."""

    def on_updates(self, updates: Updates, round: Round) -> Effect[Updates]:
        return Effect(updates.map(lambda block: flipped(block, *fence(block, 1))))


def _built_up() -> Iterator[tuple[str, Rule]]:
    off = dict.fromkeys((*SIGNS, "memory", "momentum"), 0) | {"forget": "none"}
    for name in (None, *list(off)):
        off.pop(name, None)
        options = ", ".join(f"{key}={value}" for key, value in off.items())
        if off:
            yield f"+ `{name}`" if name else "Clip and average", Rule(f"thorn({options})")


def _all_or_nothing(scores: np.ndarray, limit: float) -> np.ndarray:
    return (scores <= max(limit, np.sort(scores)[len(scores) // 2])).astype(float)


def _no_holders(updates: Updates, past: Any) -> tuple[np.ndarray, Any]:
    return np.zeros(len(updates), bool), past


THORN, EARLIER = "`thorn`", "The rule of 7985c67"
WHOLE = {THORN: Rule("thorn")}
CURVE = {f"`limit={limit}`": Rule(f"thorn(limit={limit})") for limit in (1.4, 3)}
ABLATION = {
    **dict(_built_up()),
    **WHOLE,
    "Without fading weights": Rule("thorn", (f"{_THORN}.judging.trust", _all_or_nothing)),
    "Without discounts": Rule("thorn", (f"{_THORN}.judging.discounts", lambda n, _: n * 0 + 1)),
    "Without sole holders": Rule("thorn", (f"{_THORN}.rule.find_sole_holders", _no_holders)),
    "Without earned counts": Rule("cap+thorn"),
    "With flipping": Rule([Flip(), "thorn"]),
    "With hard forgetting": Rule("thorn+forget(strength=0.002, shift=none)"),
    "With the clients' forgetting": Rule("thorn+forget"),
    **CURVE,
}
ON_IMAGES = {name: ABLATION[name] for name in ("Clip and average", "+ `momentum`", THORN)}
