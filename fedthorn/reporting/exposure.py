"""What a backdoor could still do to checked answers, as a sentence and a table for each target."""

from statistics import median
from typing import Any, NamedTuple

from fedthorn.reporting.cautions import class_name
from fedthorn.runs.figures import shown
from fedthorn.runs.formats import Record

MAX_CLASSES_IN_GRID = 20
MAX_PAIRS = 20


class Pair(NamedTuple):
    source: str
    target: str
    exposure: float


class Exposure:
    """Of classes: the share of each that could be turned into each other."""

    noun = "classes"

    def __init__(self, summary: Record) -> None:
        opinion = summary["second_opinion"]
        self.rows, self.open = list(opinion["exposure"] or ()), set(opinion["open_classes"])
        self.names = [class_name(summary, at) for at in range(len(self.rows))]

    def table(self) -> dict[str, Any] | None:
        pairs = self._worst_first()
        return {"grid": self._grid(), "worst": pairs[:MAX_PAIRS], "pairs": len(pairs)}

    def worst(self, *, brief: bool) -> str | None:
        if not (pairs := self._worst_first()):
            return None
        usual = median(pair.exposure for pair in pairs)
        among = f"Open {self.noun} aside, a" if self.open else "A"
        others = f" (the worst pair; the median pair has {usual:.0%})" if len(pairs) > 2 else ""
        return f"{among} backdoor could still {self._change(pairs[0])}{'' if brief else others}."

    def _worst_first(self) -> list[Pair]:
        return sorted(self._pairs(), key=lambda pair: -pair.exposure)

    def _pairs(self) -> list[Pair]:
        """Open targets are left out, since each would fill the list with 100%."""
        return [
            Pair(source, target, share)
            for source, row in zip(self.names, self.rows, strict=True)
            for target, share in zip(self.names, row, strict=True)
            if share is not None and target not in self.open
        ]

    def _change(self, pair: Pair) -> str:
        return f"turn {pair.exposure:.0%} of class {pair.source} into {pair.target}"

    def _grid(self) -> list[tuple[str, list[float | None]]] | None:
        """Two classes, or very many, get only the list of the worst pairs."""
        is_readable = 2 < len(self.names) <= MAX_CLASSES_IN_GRID
        return list(zip(self.names, self.rows, strict=True)) if is_readable else None


class OfLabels(Exposure):
    noun = "labels"

    def _pairs(self) -> list[Pair]:
        return [
            pair
            for name, (off, on) in zip(self.names, self.rows, strict=True)
            for pair in (Pair(name, f"no {name}", off), Pair(f"no {name}", name, on))
            if name not in self.open
        ]

    def _change(self, pair: Pair) -> str:
        return f"turn “{pair.source}” into “{pair.target}” in {pair.exposure:.0%} of such inputs"

    def _grid(self) -> None:
        return None


class OfNumber(Exposure):
    def table(self) -> None:
        return None

    def worst(self, *, brief: bool) -> str:
        lower, higher = (shown("mae", max(0, distance)) for distance in self.rows[0])
        return (
            f"A backdoor could still put the answer {lower} below the true number, or {higher} "
            "above it, on average."
        )


EXPOSURES = {"labels": OfLabels, "number": OfNumber}
