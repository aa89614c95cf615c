from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from fedthorn.config.specs import Positive, Share
from fedthorn.errors import printable
from fedthorn.strategies.core import Effect, Model, Round, Stage, Updates
from fedthorn.strategies.core.knowledge import LayerInputs, Probe
from fedthorn.strategies.lora.adapter_layers import AdapterLayers
from fedthorn.strategies.numerics.threads import in_order
from fedthorn.strategies.stages.forgetting_costs import clients_loss, shift_of_answers, too_rare
from fedthorn.strategies.stages.unused_directions import UnusedDirections

# Each client lacks some of what the others know, so they forget rarely, and at half the rate.
CLIENTS_PERIOD = 4
# With sound examples, clients would lose less than this share.
MOST_LOST = 0.2

_UNFIT = (
    "Not every check could run: forgetting is held back, since the reference examples lack much of "
    "what most clients' data uses in '{}'. Check that they are scaled and encoded as the clients' "
    "are, and as varied."
)
_RARE = (
    "Not every check could run: the reference has too few examples of class {} to show what "
    "forgetting costs it. A backdoor in so rare a class is also hard to see. Add examples of it."
)


@dataclass(frozen=True)
class ForgetState:
    """The weights that the run started with, and whether the reference last proved unfit."""

    start: Model = field(default_factory=dict)
    is_unfit: bool = False


@dataclass(frozen=True)
class Forget(Stage):
    """Undo what the model has learned about directions that clean inputs do not use.

    A backdoor rests on weights that honest data never pushes back on. With C the covariance of a
    layer's inputs on clean examples, and L its weights less those that the run started with,

        L += rate x (L C (C + strength x trace(C) I)^-1 - L),

    and the bias keeps the mean output as it was. So a direction fades if it holds less than the
    share `strength` of the inputs' variance. No labels are needed, and nobody is judged.

    `shift` is a round's budget. The rate falls until no class's answers on the examples move by
    more, and until most clients lose no greater share of what any layer has learned. If they would
    lose far more, the examples do not fit their data, and a note says so.

    Where the server has no examples and the user names this stage, fedthorn's own clients apply it
    after training in every fourth round, each on its own data.
    """

    strength: Positive = 2e-5
    rate: Share = 1.0
    shift: Positive | None = 0.02
    needs_examples = True
    state_type = ForgetState

    def on_model(self, model: Model, updates: Updates, round: Round[ForgetState]) -> Effect[Model]:
        if (probe := round.probe) is None:
            return Effect(model)
        names, past = updates.layout.parameters, round.state
        start = past.start or {name: updates.base[name].copy() for name in names}
        plain, losses = AdapterLayers(model, start), {"": 0.0}
        # Under secure aggregation each reply is the sum, which soon holds little but a backdoor.
        # So it counts only if nearly all would be lost, from the first round on.
        is_sum = not np.ptp(updates.norms)

        def held_back(unused: UnusedDirections, changed: Model) -> Model:
            if not self.shift or (is_sum and past.start and not past.is_unfit):
                return changed
            lost = clients_loss(unused, plain, changed, updates)
            losses[unused.layer.weight] = lost = 0 if is_sum and lost < 1 - MOST_LOST else lost
            return _towards(changed, plain.model, self.shift / max(lost, self.shift))

        changed = self._within_shift(self._forgotten(plain, probe, held_back), plain, probe)
        worst = max(sorted(losses), key=losses.__getitem__)
        is_unfit, rare = losses[worst] > MOST_LOST, too_rare(probe)
        notes = [_UNFIT.format(printable(worst))] if is_unfit and not past.is_unfit else []
        notes += [_RARE.format(rare[0])] if rare and not past.start else []
        state, protected = ForgetState(start, is_unfit), False if is_unfit or rare else None
        return Effect({**model, **changed}, state=state, notes=notes, protected=protected)

    def client_step(self, number: int, sampled: int) -> "Forget | None":
        return None if number % CLIENTS_PERIOD else replace(self, rate=self.rate / 2, shift=None)

    def changes(self, model: Model, start: Model, probe: Probe) -> Model:
        """What a client changes, with no budget: it forgets on the very data that it trained on."""
        plain = AdapterLayers(model, start)
        return plain.as_adapters(self._forgotten(plain, probe, lambda _, changed: changed))

    def _forgotten(
        self, plain: AdapterLayers, probe: Probe, then: Callable[[UnusedDirections, Model], Model]
    ) -> Model:
        """Layers that are not in the start stay as they are."""

        def of(layer: LayerInputs) -> Model:
            unused = UnusedDirections(layer, self.strength)
            return then(unused, unused.forget(plain.model, plain.start, self.rate))

        layers = [layer for layer in probe.layer_inputs(plain.real) if layer.weight in plain.start]
        return {name: array for own in in_order(of, layers) for name, array in own.items()}

    def _within_shift(self, changed: Model, plain: AdapterLayers, probe: Probe) -> Model:
        if not (changed and self.shift):
            return plain.as_adapters(changed)
        share, shift_of = 1.0, shift_of_answers(probe, plain.real)
        while share >= min(self.shift, 1):
            tried = plain.as_adapters(_towards(changed, plain.model, share))
            if (shift := shift_of({**plain.real, **tried})) <= self.shift:
                return tried
            share *= self.shift / shift / 2
        return {}


def _towards(changed: Model, model: Model, share: float) -> Model:
    return {name: model[name] + share * (array - model[name]) for name, array in changed.items()}
