"""The attacks. A backdoor is a trigger, which changes inputs, carried by an evasion."""

from collections.abc import Callable

from fedthorn.attacks.attack import Attack, Honest
from fedthorn.attacks.evasions.cba import Cba
from fedthorn.attacks.evasions.chameleon import Chameleon
from fedthorn.attacks.evasions.constrained import Constrained
from fedthorn.attacks.evasions.critical_layers import CriticalLayers
from fedthorn.attacks.evasions.dba import Dba
from fedthorn.attacks.evasions.fence import Fence
from fedthorn.attacks.evasions.mimic import Mimic
from fedthorn.attacks.evasions.neurotoxin import Neurotoxin
from fedthorn.attacks.evasions.offset import Offset
from fedthorn.attacks.evasions.pgd import Pgd
from fedthorn.attacks.evasions.shrink import Shrink
from fedthorn.attacks.evasions.spa import Spa
from fedthorn.attacks.evasions.spanned import Spanned
from fedthorn.attacks.evasions.three_d_fed import ThreeDFed
from fedthorn.attacks.evasions.veiled import Veiled
from fedthorn.attacks.untargeted.alie import Alie
from fedthorn.attacks.untargeted.fang import Fang
from fedthorn.attacks.untargeted.gaussian import Gaussian
from fedthorn.attacks.untargeted.ipm import Ipm
from fedthorn.attacks.untargeted.label_flip import LabelFlip
from fedthorn.attacks.untargeted.min_max import MinMax
from fedthorn.attacks.untargeted.min_sum import MinSum
from fedthorn.attacks.untargeted.poisonedfl import PoisonedFl
from fedthorn.attacks.untargeted.sign_flip import SignFlip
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
    "min-sum": MinSum,
    "sign-flip": SignFlip,
    "gaussian": Gaussian,
    "fang": Fang,
    "poisonedfl": PoisonedFl,
    "neurotoxin": Neurotoxin,
    "constrained": Constrained,
    "pgd": Pgd,
    "critical-layers": CriticalLayers,
    "chameleon": Chameleon,
    "3dfed": ThreeDFed,
    "fence": Fence,
    "shrink": Shrink,
    "mimic": Mimic,
    "spanned": Spanned,
    "offset": Offset,
    "veiled": Veiled,
}


def make_attack(spec: str) -> Attack:
    attack = build("attack", spec, ATTACKS)
    if not isinstance(attack, Attack):
        raise InputError(f"The attack '{spec}' must be a subclass of fedthorn.Attack.")
    return attack
