"""Short spellings of `Defended(FedAvg(...), defense)`."""

import inspect
from dataclasses import fields
from typing import Any

from flwr.serverapp.strategy import FedAvg

from fedthorn.config.specs import AUTO, Spec
from fedthorn.strategies.arguments import check_arguments
from fedthorn.strategies.chains import DefenseLike
from fedthorn.strategies.defenses import feddlad, thorn
from fedthorn.strategies.flower.defended import Defended

_FEDAVG_ARGUMENTS = inspect.signature(FedAvg).parameters


class RobustStrategy(Defended):
    """Any defense in place of Flower's `FedAvg`.

    Args:
        defense: As for `Defended`.
        **arguments: Those of `FedAvg`, and the keyword arguments of `Defended`.

    Example:
        >>> fedthorn.RobustStrategy("clip+median", fraction_train=0.5).strategy.fraction_train
        0.5
    """

    def __init__(self, defense: DefenseLike = "thorn", **arguments: Any) -> None:
        flowers = {name: arguments.pop(name) for name in _FEDAVG_ARGUMENTS if name in arguments}
        check_arguments(**flowers)
        super().__init__(FedAvg(**flowers), defense, **arguments)


class FedDLAD(RobustStrategy):
    """The baseline `feddlad` in place of Flower's `FedAvg`.

    Args:
        **arguments: Those of `FedAvg`, the keyword arguments of `Defended`, and the rule's
            options: `trusted`, `pardon`, `mu`, `cof`, `clip`, `iqr` and `outliers`.

    Example:
        >>> strategy = fedthorn.FedDLAD(fraction_train=0.5, outliers="median")

    Reference:
        Ding, Yang and Huang, IJCAI 2025.
    """

    def __init__(self, **arguments: Any) -> None:
        super().__init__(_take_spec("feddlad", feddlad.FedDLAD, arguments), **arguments)


class Thorn(RobustStrategy):
    """The recommended defense, `thorn`, in place of Flower's `FedAvg`.

    It leaves out clients whose updates look like an attack, and clips and averages the rest. Given
    a `reference`, it then removes from the model what clean inputs do not use.

    Args:
        **arguments: Those of `FedAvg`, the keyword arguments of `Defended`, and the rule's
            options: `limit`, `memory`, `clip`, `momentum`, `forget`, `spiky`, `lone`, `allied`,
            `twin`, `contrary` and `long`. A spec's `none` is written `None`.

    Example:
        >>> strategy = fedthorn.Thorn(fraction_train=0.5, vouch=["clinic"], on_round=print)

    Reference:
        docs/reference/defenses.md gives the rule as formulas, and explains its options.
    """

    def __init__(self, **arguments: Any) -> None:
        super().__init__(_take_spec("thorn", thorn.Thorn, arguments), **arguments)


def _take_spec(name: str, kind: Any, arguments: dict[str, Any]) -> Spec:
    """A defense's spec from its options, which are removed from `arguments`."""
    options = {f.name: arguments.pop(f.name) for f in fields(kind) if f.name in arguments}
    return Spec(name, {key: AUTO if value == "auto" else value for key, value in options.items()})
