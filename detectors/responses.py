"""What the gate can do with a round that raised an alarm."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from fedthorn.config.specs import build
from fedthorn.strategies.core.defense import Defense
from fedthorn.strategies.defenses import DEFENSES, make_defense


@dataclass(frozen=True)
class Exclude:
    """Leave the suspects out. If the detector names none, FedDLAD takes the round."""


@dataclass(frozen=True)
class Damp:
    """Take only the share `rate` of the round's step."""

    rate: Annotated[float, Field(gt=0, lt=1)] = 0.5


@dataclass(frozen=True)
class Skip:
    """Keep the model. A bad node that is in every round then stops all learning."""


@dataclass(frozen=True)
class Log:
    """Record the alarm, and change nothing."""


Response = Exclude | Damp | Skip | Log | Defense

RESPONSES: dict[str, Callable[..., Response]] = {
    "exclude": Exclude,
    "damp": Damp,
    "skip": Skip,
    "log": Log,
}


def make_response(response: str | Response) -> Response:
    made = (
        build("on-alarm", response, RESPONSES | DEFENSES) if isinstance(response, str) else response
    )
    return made if isinstance(made, Exclude | Damp | Skip | Log) else make_defense(made)
