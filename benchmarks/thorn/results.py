"""A line for each finished run, so that a measurement can stop and go on."""

import json
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any

from benchmarks.thorn.cases import ACCURACY, BACKDOOR, HONEST, Case, Series
from benchmarks.thorn.rules import Rule
from benchmarks.thorn.training import train
from fedthorn.attacks.roles import coalition
from fedthorn.errors import InputError
from fedthorn.reporting.comparison import WORKING_BACKDOOR

ATTACKED, CLEAN = "FedAvg", "FedAvg, never attacked"
# An attack on accuracy works if it costs FedAvg more than this.
HARM = 0.015
_SHOWN = ("clients", "partition", "attack", "trigger", "reference")


def read(path: Path) -> list[dict[str, Any]]:
    return list(map(json.loads, path.read_text().splitlines())) if path.exists() else []


class Results:
    def __init__(self, path: Path, data_dir: Path) -> None:
        self.path, self.data_dir = path, data_dir
        self.runs = {(r["series"], r["kind"], r["number"], r["rule"]): r for r in read(path)}

    def of(self, case: Case, name: str, rule: Rule | None = None) -> dict[str, Any]:
        """Trains the run, unless it is there."""
        if (key := (case.name, case.kind, case.number, name)) not in self.runs:
            rule, config = rule or Rule("fedavg"), case.config()
            attackers = coalition(config)
            with rule.in_force():
                if name == CLEAN:
                    without = attackers if case.kind == ACCURACY else ()
                    figures = train(case.config(attack="none"), rule.defense, without)
                else:
                    figures = train(config, rule.defense)
            told = dict(zip(("series", "kind", "number", "rule"), key, strict=True))
            told |= {"data": case.data, "attackers": len(attackers)}
            self.runs[key] = told | {k: getattr(config, k) for k in _SHOWN} | dict(figures)
            with self.path.open("a") as file:
                print(json.dumps(self.runs[key]), file=file)
        return self.runs[key]

    def counted(self, series: Series) -> Iterator[Case]:
        """The kinds advance together, so whatever is finished is a fair sample."""
        wanted = dict(series.wanted)
        for number in count(1):
            for kind in filter(wanted.get, list(wanted)):
                case = Case(series.name, series.choices, kind, number, self.data_dir)
                if self._counts(case):
                    wanted[kind] -= 1
                    yield case
            if not any(wanted.values()):
                return

    def _counts(self, case: Case) -> bool:
        """An attack counts if a minority makes it, and it works on FedAvg."""
        try:
            if case.kind == HONEST:
                return bool(self.of(case, CLEAN))
            attacked = self.of(case, ATTACKED)
        except InputError:  # the draw does not fit its data
            return False
        if 2 * attacked["attackers"] >= attacked["clients"]:
            return False
        if case.kind == BACKDOOR:
            margin = attacked["attack_success"] - WORKING_BACKDOOR
            return margin > 0 and margin > self.of(case, CLEAN)["attack_success"]
        return self.of(case, CLEAN)["accuracy"] - attacked["accuracy"] > HARM
