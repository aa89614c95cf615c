"""The attacks, one file for each."""

from collections.abc import Callable

from fedthorn.attacks.alie import Alie
from fedthorn.attacks.attack import Attack, Honest
from fedthorn.attacks.cba import Cba
from fedthorn.attacks.constrained import Constrained
from fedthorn.attacks.dba import Dba
from fedthorn.attacks.fence import Fence
from fedthorn.attacks.ipm import Ipm
from fedthorn.attacks.label_flip import LabelFlip
from fedthorn.attacks.mimic import Mimic
from fedthorn.attacks.min_max import MinMax
from fedthorn.attacks.neurotoxin import Neurotoxin
from fedthorn.attacks.shrink import Shrink
from fedthorn.attacks.spa import Spa
from fedthorn.config.specs import build
from fedthorn.errors import InputError

ATTACKS: dict[str, Callable[..., Attack]] = {
    "none": Honest,
    "cba": Cba,
    "dba": Dba,
    "spa": Spa,
    "label-flip": LabelFlip,
    "alie": Alie,
    "ipm": Ipm,
    "min-max": MinMax,
    "neurotoxin": Neurotoxin,
    "constrained": Constrained,
    "fence": Fence,
    "shrink": Shrink,
    "mimic": Mimic,
}


def make_attack(spec: str) -> Attack:
    attack = build("attack", spec, ATTACKS)
    if not isinstance(attack, Attack):
        raise InputError(f"The attack '{spec}' must be a subclass of fedthorn.Attack.")
    return attack
