"""Taking one round through a pipeline: the gate, stages, the rule, and more stages."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, Protocol

import numpy as np
from numpy.typing import NDArray
from typing_extensions import TypeVar

from fedthorn.errors import InputError, RunError
from fedthorn.strategies.core import MAJORITY, Model, Outcome, Updates
from fedthorn.strategies.core.knowledge import Knowledge
from fedthorn.strategies.core.merge import copied, merged_model
from fedthorn.strategies.core.pipeline import (
    GateStage,
    KeepModel,
    NamedStage,
    Pipeline,
    PipelineState,
)
from fedthorn.strategies.core.report import ReportBuilder
from fedthorn.strategies.core.stage import Effect, Part, Round, Stage
from fedthorn.strategies.core.state import State, from_arrays, to_arrays
from fedthorn.strategies.core.validation import Intake, InvalidReplyError, read_only, valid_model
from fedthorn.strategies.core.verdicts import RoundReport, Status, Verdict
from fedthorn.strategies.lora.products import Products
from fedthorn.strategies.numerics.arrays import Vector
from fedthorn.strategies.numerics.seeds import stream

T = TypeVar("T")
S = TypeVar("S", default=PipelineState)


@dataclass(frozen=True)
class Aggregate(Generic[S]):
    """The new model, the state for the next round, and what happened to each client."""

    model: dict[str, NDArray[Any]]
    state: S
    report: RoundReport

    @property
    def verdicts(self) -> tuple[Verdict, ...]:
        return self.report.clients


class Finisher(Protocol):
    """A wrapped strategy, which turns replies into the model. It may raise `KeepModel`."""

    @property
    def name(self) -> str: ...

    @property
    def is_private(self) -> bool:
        """Whether it adds noise that is sized for the replies as they were sent."""

    def finish_combined(self, replies: Updates, model: Model, counted: Sequence[str]) -> Model:
        """From one model, into which the `counted` clients went."""

    def finish_each(self, replies: Updates, updates: Updates) -> Model:
        """From the kept replies, whose `updates` a stage may have reshaped."""


def defend(
    pipeline: Pipeline,
    intake: Intake,
    number: int,
    seed: int,
    state: PipelineState,
    known: Knowledge,
    finisher: Finisher | None = None,
    products: Products | None = None,
) -> Aggregate:
    """Take a round's valid replies through a pipeline. If the model cannot move, say why.

    A caller that has already worked out the round's `products` can hand them over.
    """
    if products is None or pipeline.is_bare:
        products = Products(intake, seed, state.last_adapters, as_sent=pipeline.is_bare)
    asked = max(len(intake.updates) + len(intake.refused), state.most_asked)
    state = replace(state, most_asked=asked)
    run = _Run(pipeline, intake, number, seed, state, known, products)
    try:
        _check_enough(pipeline, len(intake.updates), asked)
        model = run.through(finisher)
    except KeepModel as why:
        # Of a round that ended early, only what the gate learned is remembered.
        state = replace(state, gate=run.gate_state)
        return Aggregate(copied(intake.updates.base), state, run.report.build_unused(str(why)))
    report = run.report.build("the defense accepted no update" if model is None else None)
    # Distances from a starting point that the replies themselves gave are not worth remembering.
    state = state if intake.first else run.new_state()
    return Aggregate(dict(model or copied(intake.updates.base)), state, report)


def kept(intake: Intake, number: int, state: PipelineState, why: str) -> Aggregate:
    """The result of a round that leaves the model as it was."""
    report = ReportBuilder(number, intake).build_unused(why)
    return Aggregate(copied(intake.updates.base), state, report)


def _check_enough(pipeline: Pipeline, valid: int, asked: int) -> None:
    """A federation that is large enough to be protected never takes an unprotected step."""
    if not valid:
        raise KeepModel("no valid reply arrived")
    _check_options(pipeline, valid)
    defense = pipeline.rule
    for needed in () if defense.is_mean else (defense.min_replies, MAJORITY):
        if valid < needed <= min(asked, defense.min_replies):
            raise KeepModel(f"{_too_few(needed, valid)}, of {asked} clients")


def _check_options(part: Part | Pipeline, replies: int) -> None:
    try:
        part.check(replies)
    except InputError as error:
        raise KeepModel(str(error).rstrip(".")) from None


def _too_few(needed: int, valid: int) -> str:
    return f"it takes {needed} valid replies to outvote one attacker, and there were {valid}"


def _stored(part: Part, state: Any, old: State) -> State:
    """The named arrays for the state that a part returned. Untyped ones are added to `old`."""
    if part.state_type and isinstance(state, part.state_type):
        return to_arrays(state)
    if not part.state_type and isinstance(state, Mapping):
        return {**old, **{name: np.asarray(array) for name, array in state.items()}}
    wanted = part.state_type.__name__ if part.state_type else "named arrays, or set state_type"
    raise RunError(f"{type(part).__name__} must return its state as {wanted}.")


@dataclass
class _Run:
    """One round on its way through a pipeline."""

    pipeline: Pipeline
    intake: Intake
    number: int
    seed: int
    state: PipelineState
    known_as_given: Knowledge
    products: Products

    def __post_init__(self) -> None:
        self.known = self.products.adapt(self.known_as_given)
        self.report = ReportBuilder(self.number, self.intake)
        self.report.knowledge = self.pipeline.source(self.known).value
        self.updates = self.products.updates
        # The same clients' replies as they came, however a stage reshapes or mixes them.
        self.replies = self.products.updates
        self.gate_state, self.chain_state = self.state.gate, self.state.defense
        self.last_adapters = self.state.last_adapters
        self.is_fallback, self.share = False, 1.0

    def new_state(self) -> PipelineState:
        state = replace(self.state, gate=self.gate_state, last_adapters=self.last_adapters)
        if self.is_fallback:
            return replace(state, fallback=self.chain_state)
        return replace(state, defense=self.chain_state)

    def through(self, finisher: Finisher | None) -> Model | None:
        if self.pipeline.gate:
            self._pass_gate(self.pipeline.gate)
        for named, given in self._stages(Stage.on_updates):
            effect = named.stage.on_updates(self.updates, given)
            self._screen(named.stage, self._record_stage(named, effect))
        _check_options(self.pipeline.rule, len(self.updates))
        for named in self.pipeline.stages:
            _check_options(named.stage, len(self.replies))

        if finisher and not self.pipeline.combines:
            model = self._pass_on(finisher)
        elif (step := self._step()) is None:
            return None
        else:
            model = merged_model(self.replies, step)
            del step  # as large as two models
            model = self.products.factored(model, self.report.counted)
            if finisher:
                replies = self.products.as_sent(self.replies)
                model = finisher.finish_combined(replies, model, self.report.counted)

        model = {**model, **copied({name: self.replies.base[name] for name in self.intake.unsent})}
        self.last_adapters = {**self.last_adapters, **self.products.base_factors()}
        # From here on, stages work on the model itself, adapters and all.
        self.updates, self.known = self.products.as_sent(self.updates), self.known_as_given
        if (defense := self.pipeline.rule).overrides(Part.on_model):
            given = self._round(defense, self.chain_state.rule, self._stream_name("_Planting"))
            changed = defense.on_model(read_only(model), self.updates, given)
            state = self._record(defense, changed, self.chain_state.rule, is_explicit=False)
            self.chain_state = replace(self.chain_state, rule=state)
            model = self._validate(changed.value, defense)
        for named, given in self._stages(Stage.on_model):
            changed = named.stage.on_model(read_only(model), self.updates, given)
            model = self._validate(self._record_stage(named, changed).value, named.stage)
        # fedthorn's own clients train plain LoRA. Others' adapters may depend on their factoring.
        # A wrapped strategy's step does too, so no single reply's factoring may reach it.
        if self.known.asks_clients or (
            finisher and (finisher.is_private or not self.report.all_alike)
        ):
            return model
        return self.products.as_clients_factor(model)

    def _pass_gate(self, gate: GateStage) -> None:
        given = self._round(gate, self.gate_state, "stage @gate/Gate")
        effect = gate.on_updates(self.updates, given)
        self.report.gate, self.share = effect.finding, effect.share
        self.gate_state = _stored(gate, effect.state, {})
        self._record(gate, replace(effect, state=None), {}, is_explicit=True)
        self._screen(gate, effect)
        if effect.instead:
            self.pipeline, self.chain_state = effect.instead, self.state.fallback
            self.is_fallback = True

    def _screen(self, stage: Stage, effect: Effect[Updates]) -> None:
        given, self.updates, mixes = self.updates, effect.value, stage.mixes
        if not isinstance(self.updates, Updates) or not (mixes or self.updates.ids == given.ids):
            raise RunError(
                f"{type(stage).__name__} must return the same clients' Updates. "
                "To leave a client out, give it a rejected verdict."
            )
        rows = [row for row, v in enumerate(effect.verdicts) if Status(v.status).counted]
        if effect.verdicts and len(rows) < len(given) and not mixes:
            if not rows:
                raise KeepModel("every update was left out")
            self.updates = self.updates.take(rows)
            if not self.report.mixed:
                self.replies = self.replies.take(rows)
        if mixes:
            self.report.mark_mixed(self.replies.ids)

    def _pass_on(self, finisher: Finisher) -> Model:
        replies, updates = self.products.as_sent(self.replies), self.updates
        if finisher.is_private:  # other factors could be longer than what a client clipped
            updates = self.products.as_sent(updates)
        if self.share < 1:
            updates = updates.scaled(np.full(len(updates), self.share))
        passed = Verdict(Status.AGGREGATED, f"passed to {finisher.name}")
        self.report.add_verdicts(finisher, updates.ids, [passed] * len(updates))
        if self.products.adapters and not finisher.is_private:
            replies = updates = self.products.aligned(updates)
        return finisher.finish_each(replies, updates)

    def _step(self) -> Vector | None:
        step = self._apply_rule()
        if step is None:
            return None
        self._check_step(step, self.pipeline.rule)
        if self.share < 1:
            step *= self.share
        for named, given in self._stages(Stage.on_step):
            step = self._record_stage(named, named.stage.on_step(step, self.updates, given)).value
            self._check_step(step, named.stage)
        return step

    def _apply_rule(self) -> Vector | None:
        rule, updates = self.pipeline.rule, self.updates
        outcome = rule(updates, self._round(rule, self.chain_state.rule, "defense"))
        if not isinstance(outcome, Outcome) or len(outcome.verdicts) != len(updates):
            raise RunError(
                f"{type(rule).__name__} must return an Outcome with one verdict for each update."
            )
        self.report.add_verdicts(rule, updates.ids, outcome.verdicts)
        self.report.add(outcome.metrics, outcome.notes, outcome.protected)
        if rule.protects:
            needed = rule.min_replies
            self.report.add_majority(len(updates) >= needed, _too_few(needed, len(updates)))
        elif not rule.is_mean:
            self.report.add_majority(
                False, "with these options, one update can outweigh all others"
            )
        state = self.chain_state.rule
        state = state if outcome.state is None else _stored(rule, outcome.state, {})
        self.chain_state = replace(self.chain_state, rule=state)
        if outcome.delta is None:
            return None
        # Later stages work in place, so the step must not be an array that the rule remembers.
        step = np.asarray(outcome.delta, dtype=float)
        remembered = any(
            a.size >= step.size and np.may_share_memory(step, a) for a in state.values()
        )
        return step.copy() if remembered or not step.flags.writeable else step

    def _check_step(self, step: Vector, source: object) -> None:
        if np.shape(step) != (self.replies.size,):
            name = type(source).__name__
            raise RunError(f"{name} must return a delta of {self.replies.size} values, or None.")
        if not np.isfinite(step).all():
            raise KeepModel("the defense's step was not finite")

    def _validate(self, model: Model, stage: Part) -> Model:
        base = self.intake.updates.base
        try:
            model = valid_model(model, base, self.intake.updates.layout)
        except InvalidReplyError as fault:
            raise KeepModel(f"in the model from {type(stage).__name__}, {fault}") from None
        return {name: array.astype(base[name].dtype) for name, array in model.items()}

    def _stages(self, hook: Callable[..., object]) -> Iterator[tuple[NamedStage, Round[Any]]]:
        """Each stage that has this hook, with the round as that stage is to see it."""
        for named in self.pipeline.stages:
            name, stage, is_explicit = named
            if stage.overrides(hook):
                place = f"@stage/{name}/" if is_explicit else ""
                stream_name = self._stream_name(place + type(stage).__name__)
                yield named, self._round(stage, self.chain_state.stages.get(name, {}), stream_name)

    def _stream_name(self, name: str) -> str:
        """A stored run draws its random numbers by these names, so they must never change."""
        return f"stage {'@gate/defense/' if self.is_fallback else ''}{name}"

    def _round(self, part: Part, arrays: State, stream_name: str) -> Round[Any]:
        arrays, rng = read_only(arrays), stream(self.seed, stream_name, self.number)
        state = from_arrays(part.state_type, arrays) if part.state_type else arrays
        return Round(self.number, rng, state, self._server_delta, self.known)

    def _record_stage(self, named: NamedStage, effect: Effect[T]) -> Effect[T]:
        name, stage, is_explicit = named
        stages = self.chain_state.stages
        state = self._record(stage, effect, stages.get(name, {}), is_explicit=is_explicit)
        self.chain_state = replace(self.chain_state, stages={**stages, name: state})
        return effect

    def _record(self, part: Part, effect: Effect[Any], old: State, *, is_explicit: bool) -> State:
        """Add all that a hook reports to the round's report, and return the part's new state."""
        if not isinstance(effect, Effect):
            raise RunError(f"{type(part).__name__} must return an Effect.")
        if effect.verdicts:
            self.report.add_verdicts(part, self.updates.ids, effect.verdicts, of_stage=True)
        # How many replies protect a round is for the rule to say, not for the stages it brings.
        protected = None if effect.protected and not is_explicit else effect.protected
        self.report.add(effect.metrics, effect.notes, protected)
        if effect.keep:
            raise KeepModel(effect.keep)
        return old if effect.state is None else _stored(part, effect.state, old)

    def _server_delta(self) -> Vector:
        if self.known.server_update is None:
            raise InputError("This defense calls server_update(), but none was given.")
        base, layout = self.intake.updates.base, self.intake.updates.layout
        try:
            trained = valid_model(self.known.server_update(copied(base)), base, layout)
        except InvalidReplyError as fault:
            raise RunError(f"Training on the server's own data failed: {fault}.") from None
        flatten = self.replies.layout.flatten
        return flatten(self.products.products_of(trained)) - flatten(self.replies.base)
