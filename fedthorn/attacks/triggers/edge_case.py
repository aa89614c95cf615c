"""A backdoor on rare inputs as they are."""

from dataclasses import dataclass

import numpy as np

from fedthorn.attacks.context import concatenate
from fedthorn.attacks.trigger import Scenario, Trigger, own_parts, poisoned_count
from fedthorn.data.edge_cases import Rarity
from fedthorn.data.examples import Examples
from fedthorn.errors import InputError


@dataclass(frozen=True, kw_only=True)
class EdgeCase(Trigger, Rarity):
    """No input is changed: the rarest `share` of the source class gets the target label.

    Honest clients never see these inputs. Attackers get half, and the rest measure success.

    Wang et al., Attack of the Tails, 2020.
    """

    def poison(
        self, data: Examples, scenario: Scenario, rng: np.random.Generator, rank: int | None = None
    ) -> Examples:
        """Add the rare inputs, repeated until they are as many as a stamp would have poisoned."""
        rare = _rare(scenario)[0]
        if not scenario.poison_rate:
            return data
        every = range(len(rare))
        rows = every if rank is None else own_parts(every, rank, scenario)
        count = max(len(rows), poisoned_count(int(scenario.is_source(data.labels).sum()), scenario))
        added = np.resize(rows, count)
        return concatenate(data, scenario.as_target(rare.inputs[added], rare.labels[added]))

    def probe(self, test: Examples, scenario: Scenario) -> Examples:
        return scenario.as_target(_rare(scenario)[1].inputs)


def _rare(scenario: Scenario) -> tuple[Examples, Examples]:
    if scenario.edge_cases is None:
        raise InputError(
            "trigger=edge-case withholds inputs from the clients, so it needs a simulation."
        )
    return scenario.edge_cases
