from dataclasses import dataclass

from fedthorn.strategies.core.defense import Outcome, Round
from fedthorn.strategies.core.updates import Updates
from fedthorn.strategies.core.verdicts import Status, Verdict
from fedthorn.strategies.stages.momentum import Momentum, with_momentum


@dataclass(frozen=True)
class FedAvg:
    """No defense: the mean by claimed example count. The control in every comparison.

    `momentum` adds that share of the last step, for a fair comparison with `thorn`.

    McMahan et al., Communication-Efficient Learning of Deep Networks from Decentralized Data, 2017.
    """

    momentum: Momentum = 0.0

    def __call__(self, updates: Updates, round: Round) -> Outcome:
        shares = updates.shares()
        verdicts = [Verdict(Status.AGGREGATED, "averaged", weight=share) for share in shares]
        step = updates.combine(shares)
        return Outcome(step, verdicts, with_momentum(step, self.momentum, round.state))
