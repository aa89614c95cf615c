"""Server momentum, as in Hsu et al., Measuring the Effects of Non-Identical Data, 2019."""

from typing import Annotated

import numpy as np
from pydantic import Field

from fedthorn.errors import InputError
from fedthorn.strategies.core.defense import State
from fedthorn.strategies.core.validation import LARGEST_VALUE
from fedthorn.strategies.numerics.arrays import Vector

Momentum = Annotated[float, Field(ge=0, lt=1)]

_KEY = "last-step"


def with_momentum(step: Vector, momentum: float, state: State) -> State:
    """Add the share `momentum` of the last step to `step`, in place. Returns what to remember."""
    if not momentum:
        return {}
    if _KEY in state:
        if state[_KEY].shape != step.shape:
            raise InputError(
                f"The defense's state is from a model of {state[_KEY].size:,} parameters, and this "
                f"one has {step.size:,}. Use a new strategy, or no state, for each model."
            )
        step += np.float32(momentum) * state[_KEY]
    remembered = np.empty(step.size, np.float32)
    return {_KEY: np.clip(step, -LARGEST_VALUE, LARGEST_VALUE, out=remembered)}
