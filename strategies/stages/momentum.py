from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fedthorn.config.specs import Decay
from fedthorn.errors import InputError
from fedthorn.strategies.core import Effect, Round, Stage, Updates
from fedthorn.strategies.core.layout import LARGEST_VALUE
from fedthorn.strategies.numerics.arrays import Vector


@dataclass(frozen=True)
class MomentumState:
    last_step: NDArray[np.float32] | None = None


@dataclass(frozen=True)
class Momentum(Stage):
    """Add the share `beta` of the last step. It is left out under a strategy that has momentum.

    Hsu et al., Measuring the Effects of Non-Identical Data Distribution, 2019.
    """

    beta: Decay = 0.5
    state_type = MomentumState

    def on_step(
        self, step: Vector, updates: Updates, round: Round[MomentumState]
    ) -> Effect[Vector]:
        if (last := round.state.last_step) is not None:
            if last.shape != step.shape:
                raise InputError(
                    f"The defense's state is from a model of {last.size:,} parameters, and this "
                    f"one has {step.size:,}. Use a new strategy, or no state, for each model."
                )
            step += np.float32(self.beta) * last
        remembered = np.empty(step.size, np.float32)
        np.clip(step, -LARGEST_VALUE, LARGEST_VALUE, out=remembered)
        return Effect(step, state=MomentumState(remembered))
