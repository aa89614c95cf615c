"""From a spec such as `clip+median`, or from objects, to a pipeline."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from fedthorn.config.specs import Spec, build, canonical, chain
from fedthorn.errors import InputError
from fedthorn.strategies.core import Layout, Model, Stage
from fedthorn.strategies.core.defense import Defense, Rule
from fedthorn.strategies.core.knowledge import Knowledge, Probe, Source, has_loss
from fedthorn.strategies.core.pipeline import NamedStage, Pipeline
from fedthorn.strategies.defenses import DEFENSES
from fedthorn.strategies.stages import STAGES
from fedthorn.strategies.stages.cap import Cap
from fedthorn.strategies.stages.momentum import Momentum

# A spec, a rule, or a list of specs, stages and one rule.
DefenseLike = str | Spec | Rule | Pipeline | Sequence[Any]


def make_defense(defense: DefenseLike) -> Pipeline:
    """Check that the parts make one pipeline, and add the stages that the rule brings."""
    if isinstance(defense, Pipeline):
        return defense
    parts, name = parts_of(defense), _name(defense)
    rules = [at for at, part in enumerate(parts) if not isinstance(part, Stage)]
    if not rules:
        raise InputError(
            f"'{name}' has only stages, and no rule to combine the updates. "
            f"Add one, such as fedavg or median: {_example(parts, name)}."
        )
    if len(rules) > 1:
        raise InputError(
            f"'{name}' has {len(rules)} rules that combine the updates. Keep one, and join it "
            f"only to stages: {', '.join(STAGES)}."
        )
    _check_order(parts, name)
    before, rule, after = parts[: rules[0]], parts[rules[0]], parts[rules[0] + 1 :]
    given = {type(stage) for stage in before + after}
    own = [stage for stage in parts_of(list(rule.stages)) if type(stage) not in given]
    seen, stages = Counter[str](), []
    for group in (before, own, after):
        for stage in group:
            seen[kind := type(stage).__name__] += 1  # one that occurs twice has two states
            stages.append(NamedStage(f"{kind}-{seen[kind]}", stage, group is not own))
    pipeline = Pipeline(rule, tuple(stages), name)
    return pipeline if pipeline.rule.is_mean and not before else with_cap(pipeline)


def parts_of(defense: DefenseLike | Stage) -> list[Any]:
    if isinstance(defense, list | tuple):
        return [part for item in defense for part in parts_of(item)]
    if isinstance(defense, str | Spec):
        specs = chain(defense) if isinstance(defense, str) else [defense]
        return parts_of([build("defense", spec, DEFENSES | STAGES) for spec in specs])
    if isinstance(defense, Stage | Defense):
        return [defense]
    is_stage = any(hasattr(defense, hook) for hook in ("on_updates", "on_step", "on_model"))
    if isinstance(defense, type) or not (is_stage or callable(defense)):
        raise InputError(
            f"{defense!r} is not a defense. Give a spec such as 'feddlad', an object with "
            "__call__(updates, round), or a stage with on_updates, on_step or on_model."
        )
    return [_with_defaults(defense, Stage if is_stage else Defense)]


def _with_defaults(part: object, base: type) -> object:
    """Inheriting is optional: whatever else has a base class's hooks gets its other defaults."""
    names = ("__call__", *(name for name in dir(base) if not name.startswith("_")))
    own = {name: staticmethod(getattr(part, name)) for name in names if hasattr(part, name)}
    return type(type(part).__name__, (base,), own)()


def with_cap(pipeline: Pipeline, *, earned: bool = False) -> Pipeline:
    """Counts are claims, so only the control takes them as they come."""
    if any(isinstance(part, Cap) for part in pipeline.parts):
        return pipeline
    cap = NamedStage("Cap-1", Cap(earned=earned), is_explicit=False)
    return replace(pipeline, stages=(cap, *pipeline.stages))


def without_momentum(pipeline: Pipeline) -> Pipeline:
    stages = tuple(named for named in pipeline.stages if not isinstance(named.stage, Momentum))
    return replace(pipeline, stages=stages)


def check_needs(pipeline: Pipeline, known: Knowledge) -> None:
    """A rule does without the stages that it brings itself. One that was asked for must work."""
    for _, stage, is_explicit in pipeline.stages:
        if is_explicit and stage.needs_examples and known.source == Source.NONE:
            raise InputError(
                f"'{pipeline}' needs clean examples. Pass reference=Reference(model, inputs)."
            )
    if pipeline.runs_model and known.probe is None:
        raise InputError(
            f"'{pipeline}' runs the clients' models on the server, so it needs clean examples. "
            "Pass reference=Reference(model, inputs, labels)."
        )
    check_labels(pipeline, known.probe)
    if pipeline.root_samples and known.server_update is None:
        raise InputError(
            "This defense trains on the server's own data. Pass server_update=, "
            "a function that takes the global arrays and returns a trained copy."
        )


def check_labels(pipeline: Pipeline, probe: Probe | None) -> None:
    for part in pipeline.parts:
        if probe is not None and probe.has_own_loss and (part.needs_labels or part.needs_classes):
            raise InputError(
                f"'{pipeline}' needs a model of classes, and this one has another loss. "
                "Choose another defense, such as thorn."
            )
        if (part.needs_labels or part.needs_loss) and not has_loss(probe):
            raise InputError(f"'{pipeline}' needs reference examples that each have a class label.")


def check_model(pipeline: Pipeline, model: Model, buffers: Sequence[str] | None) -> None:
    """Refuse a model that a part cannot work on. An empty one is yet to come from the clients."""
    if not model:
        return
    layout = Layout.of(model, buffers)
    for part in pipeline.parts:
        part.check_model(model, layout)
    if pipeline.gate and pipeline.gate.fallback:
        check_model(pipeline.gate.fallback, model, buffers)


def acts_before_rule(part: object) -> bool:
    return isinstance(part, Stage) and part.overrides(Stage.on_updates)


def _check_order(parts: Sequence[Any], name: str) -> None:
    def first_act(part: object) -> int:
        if not isinstance(part, Stage):
            return 1
        return 0 if acts_before_rule(part) else 2 if part.overrides(Stage.on_step) else 3

    if (acting := sorted(parts, key=first_act)) != list(parts):
        order = ", ".join(type(part).__name__ for part in acting)
        raise InputError(f"Write the parts of '{name}' in the order in which they act: {order}.")


def _name(defense: object) -> str:
    if isinstance(defense, list | tuple):
        return "+".join(map(_name, defense))
    return canonical(defense) if isinstance(defense, str) else str(defense)


def _example(stages: Sequence[Stage], name: str) -> str:
    return f"{name}+median" if stages and acts_before_rule(stages[0]) else f"median+{name}"
