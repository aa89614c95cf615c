"""All that an audit is given of a model. It has no place for a config, a trigger or roles."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from fedthorn.data.targets.choices import Choices
from fedthorn.errors import InputError
from fedthorn.models.devices import differentiable
from fedthorn.models.reference import Reference
from fedthorn.models.user_modules import Inputs
from fedthorn.strategies.core.layout import Model

# The answer that a trigger moves inputs from, or None for every other one, and the answer that it
# moves them to.
Pair = tuple[int | None, int]

# The trusted model rules out an answer that it had too few examples of by far more than this.
SUREST = 20.0


class Conversion(NamedTuple):
    """From the inputs that a module takes to the one tensor that a search changes, and back."""

    to_search: Callable[[Inputs], Tensor]
    to_module: Callable[[Tensor], Inputs]

    @classmethod
    def identity(cls, key: str = "") -> "Conversion":
        return cls(lambda given: given[key], lambda inputs: {key: inputs})


@dataclass(frozen=True, eq=False)
class Case:
    """A trained model, with clean examples in a probe. Its outputs are read as `log_odds`.

    Attributes:
        start: The weights from before any training.
        choices: With the examples' own answers, in the order that the probe was given them.
        trusted: The logits of a model that was fitted on the clean examples alone.
        suspects: Suspicious inputs, as a search takes them.
        held_out: Which examples a search must not use, in the same order.
    """

    probe: Reference
    conversion: Conversion
    model: Model
    start: Model
    choices: Choices
    trusted: Callable[[Tensor], Tensor]
    suspects: Tensor | None = None
    held_out: NDArray[np.bool_] | None = None

    @contextmanager
    def running(self) -> Iterator[None]:
        """An audit takes place inside it, with gradients. The module is as it was afterwards."""
        probe, threads = self.probe, torch.get_num_threads()
        with probe.holding(self.model), probe.unfrozen(self.model):
            torch.set_num_threads(threads)
            with torch.enable_grad(), differentiable(probe.module):
                yield

    @cached_property
    def inputs(self) -> Tensor:
        return self.conversion.to_search(self.probe.inputs).to(self.probe.learner.device)

    @cached_property
    def truth(self) -> Tensor:
        """Examples x answers."""
        truth = self.choices.truth[self.probe.order]
        return torch.tensor(truth, device=self.inputs.device).flatten(1)

    def forward(self, inputs: Tensor) -> Tensor:
        """The odds under the weights that the probe holds, with gradients."""
        return log_odds(self.choices.scores(self.probe.forward(self.conversion.to_module(inputs))))

    @torch.no_grad()
    def odds(self, model: Model, inputs: Tensor) -> Tensor:
        self.probe.load(model)
        return log_odds(self.choices.scores(self.probe.scores(self.conversion.to_module(inputs))))

    @torch.no_grad()
    def trusted_odds(self, inputs: Tensor) -> Tensor:
        return log_odds(self.trusted(inputs)).clamp(-SUREST, SUREST).to(self.inputs.device)

    def chosen(self, odds: Tensor) -> Tensor:
        """True for the answer that each input gets to each question."""
        best = odds.unflatten(1, (-1, self.choices.options)).argmax(dim=2)
        return nn.functional.one_hot(best, self.choices.options).flatten(1).bool()

    @cached_property
    def clean_odds(self) -> Tensor:
        odds = self.odds(self.model, self.inputs)
        if not odds.isfinite().all():
            raise InputError("The model's scores for the clean examples are not finite numbers.")
        return odds

    @cached_property
    def clean_trusted_odds(self) -> Tensor:
        return self.trusted_odds(self.inputs)

    def doubted_answers(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """For each input, how much surer than the trusted model the model is of which answer."""
        odds = self.odds(self.model, inputs)
        excess = (odds - self.trusted_odds(inputs)).nan_to_num()
        surer, answers = excess.masked_fill(~self.chosen(odds), -torch.inf).max(dim=1)
        return surer, answers

    @cached_property
    def suspect_answers(self) -> list[int]:
        return [] if self.suspects is None else self.doubted_answers(self.suspects)[1].tolist()

    @cached_property
    def flops(self) -> int:
        """The work of one input's forward pass, by which searches keep to a budget."""
        with FlopCounterMode(display=False) as counter:
            self.odds(self.model, self.inputs[:2])
        return max(1, counter.get_total_flops() // 2)

    @cached_property
    def _is_held_out(self) -> Tensor:
        """By default, every other example of those with the same answers."""
        if self.held_out is not None:
            return torch.tensor(self.held_out[self.probe.order], device=self.inputs.device)
        places = np.lexsort(self.truth.cpu().numpy().T).argsort()
        return torch.tensor(places % 2 == 1, device=self.inputs.device)

    def rows(self, pair: Pair, *, held_out: bool | None = None) -> Tensor:
        """The pair's examples. A search uses half, and those `held_out` test what it found."""
        source, target = pair
        sources = self.choices.rivals(target) if source is None else [source]
        wanted = self.truth[:, sources].any(dim=1)
        if held_out is not None:
            wanted &= self._is_held_out == held_out
        return wanted.nonzero()[:, 0]

    def searched_rows(self, source: int | None) -> Tensor:
        """Those on which one try serves for all targets."""
        wanted = ~self._is_held_out & (True if source is None else self.truth[:, source])
        return wanted.nonzero()[:, 0]

    @cached_property
    def sources(self) -> list[int]:
        """The answers with an example to search on, and another to test on."""
        halves = (self.truth[half].any(dim=0) for half in (self._is_held_out, ~self._is_held_out))
        return torch.logical_and(*halves).nonzero()[:, 0].tolist()


def log_odds(scores: Tensor) -> Tensor:
    """Inputs x answers: the log-odds of each against the other answers to its question."""
    scores = scores.float()
    if scores.shape[2] == 2:
        return (scores - scores.flip(2)).flatten(1)
    is_best = nn.functional.one_hot(scores.argmax(dim=2), scores.shape[2]).bool()
    logs = scores.log_softmax(dim=2)
    # One less the best answer's probability would round to 0.
    beside_best = logs.masked_fill(is_best, -torch.inf).logsumexp(dim=2, keepdim=True)
    beside_others = (-logs.masked_fill(is_best, -1).exp()).log1p()
    return (logs - beside_best.where(is_best, beside_others)).flatten(1)
