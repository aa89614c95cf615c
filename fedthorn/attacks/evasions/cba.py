from dataclasses import dataclass

from fedthorn.attacks.backdoor import Backdoor


@dataclass(frozen=True, kw_only=True)
class Cba(Backdoor):
    """Centralised backdoor: source-class examples get a trigger and the target label.

    Bagdasaryan et al., How To Backdoor Federated Learning, 2020, without model replacement.
    """
