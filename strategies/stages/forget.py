from dataclasses import dataclass, field, replace
from functools import partial

from fedthorn.config.specs import Positive, Share
from fedthorn.strategies.core import MANY, Effect, Model, Round, Stage, Updates
from fedthorn.strategies.core.knowledge import LayerInputs, Probe, answers, moved
from fedthorn.strategies.lora.adapter_layers import AdapterLayers
from fedthorn.strategies.numerics.threads import in_order
from fedthorn.strategies.stages.reference_fit import FitCheck, UnfitError
from fedthorn.strategies.stages.unused_directions import UnusedDirections

# The `shift` for a suspicion of 1.
SHIFT_PER_SUSPICION = 0.025
# The multiples of the strength that are tried for a shift, and on how many examples.
FACTORS, TRIED_EXAMPLES = (250, 80, 25), 128
# Clients forget in every so many rounds, at this rate. Many of them average out each other's
# blind spots.
_PERIOD_AND_RATE = {"many": (2, 0.6), "few": (4, 0.4)}
# Under a rule that reports its suspicion, they forget whenever it has one. Otherwise many clients
# then forget with this period, and few clients not at all.
PERIOD_IF_WATCHED = 4

_ADVICE = (
    "Check that the reference examples are scaled and encoded as the clients' are, and as varied."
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

    The server does this on its reference examples. Without any, fedthorn's own clients do it after
    training, in some rounds, each on its own data and more gently.

    With `shift`, it forgets far harder: as hard as moves the examples' class probabilities by at
    most that much. This costs accuracy, so forget_layers default it happens only while the rule
    reports a suspicion, as `thorn` does.

    Where the clients' updates show that the server's examples do not fit their data, nothing is
    forgotten, and a note says so.
    """

    strength: Positive = 2e-5
    rate: Share = 1.0
    shift: Positive | None = None
    needs_examples = True
    state_type = ForgetState

    def on_model(self, model: Model, updates: Updates, round: Round[ForgetState]) -> Effect[Model]:
        if round.probe is None:
            return Effect(model)
        past = round.state
        start = past.start or {
            name: updates.base[name].copy() for name in updates.layout.parameters
        }
        fit = FitCheck(model, updates, past.is_unfit, is_first=not past.start)
        try:
            changed = self._for_suspicion(round.suspicion).changes(model, start, round.probe, fit)
        except UnfitError as why:
            note = f"Not every check could run: forgetting is off, since {why}. {_ADVICE}"
            notes = [] if past.is_unfit else [note]
            return Effect(model, state=ForgetState(start, True), notes=notes, protected=False)
        return Effect({**model, **changed}, state=ForgetState(start), notes=fit.notes[:1])

    def client_step(self, number: int, sampled: int, suspicion: float | None) -> "Forget | None":
        if not clients_forget(number, sampled, suspicion):
            return None
        if suspicion:
            return self._for_suspicion(suspicion)
        return replace(self, rate=_period_and_rate(sampled)[1] * self.rate)

    def changes(
        self, model: Model, start: Model, probe: Probe, fit: FitCheck | None = None
    ) -> Model:
        """The arrays that forgetting changes. Layers that are not in `start` stay as they are.

        A client needs no `fit`, since it forgets on the very data that it trained on.
        """
        plain = AdapterLayers(model, start)
        layers = [layer for layer in probe.layer_inputs(model) if layer.weight in plain.start]

        def forget_layer(how: Forget, layer: LayerInputs) -> Model:
            hard = how.shift is not None
            unused = UnusedDirections(layer, how.strength, cautious=not hard)
            forget = partial(unused.forget, share=how.rate)
            if fit is None:
                return forget(plain.model, plain.start)
            return fit.forget_layer(layer, plain.model, plain.start, forget, hard=hard)

        def forget_layers(how: Forget) -> Model:
            changed = in_order(partial(forget_layer, how), layers)
            return plain.as_adapters({name: a for arrays in changed for name, a in arrays.items()})

        gentle = replace(self, shift=None)
        if self.shift is None or (fit and fit.failed_before):
            return forget_layers(gentle)
        if fit and fit.is_first:
            forget_layers(gentle)  # which tells best whether the examples fit
        before = answers(probe, model, TRIED_EXAMPLES)
        for factor in FACTORS:
            try:
                changed = forget_layers(replace(self, strength=factor * self.strength))
            except UnfitError as why:
                if fit:
                    fit.notes.append(f"Forgetting was held back, since otherwise {why}.")
                continue
            if factor == FACTORS[-1]:
                return changed
            after = answers(probe, {**model, **changed}, TRIED_EXAMPLES)
            if moved(probe, before, after) <= self.shift:
                return changed
        return forget_layers(gentle)

    def _for_suspicion(self, suspicion: float | None) -> "Forget":
        if not suspicion:
            return self
        return replace(self, shift=self.shift or suspicion * SHIFT_PER_SUSPICION)


def clients_forget(number: int, sampled: int, suspicion: float | None) -> bool:
    if suspicion is not None:
        return bool(suspicion) or (sampled >= MANY and not number % PERIOD_IF_WATCHED)
    return not number % _period_and_rate(sampled)[0]


def _period_and_rate(sampled: int) -> tuple[int, float]:
    return _PERIOD_AND_RATE["many" if sampled >= MANY else "few"]
