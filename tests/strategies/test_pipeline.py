"""Stages around a rule, and what holds for every pipeline."""

from dataclasses import dataclass, replace

import numpy as np
import pytest
from flwr.serverapp.strategy import FedAvg, FedAvgM

from fedthorn import (
    AnomalyGate,
    Defended,
    Defense,
    Effect,
    InputError,
    Outcome,
    RobustStrategy,
    Stage,
    Status,
    Thorn,
    Verdict,
    aggregate,
    check_defense,
)
from fedthorn.config.specs import canonical
from fedthorn.strategies.stages import STAGES
from tests.strategies.rules import ON_ARRAYS, ON_NETWORK, knowledge
from tests.support import assert_same_model, content, network, one_round, trained

BASE = network()
ZERO = {"w": np.zeros(1)}
ROBUST = [name for name in ON_NETWORK if name != "fedavg"]


def scalars(*values):
    return [{"w": np.array([value], float)} for value in values]


@dataclass(frozen=True)
class Positive(Stage):
    def on_updates(self, updates, round):
        signs = updates.dense()[:, 0] > 0
        statuses = [Status.ACCEPTED if sign else Status.REJECTED for sign in signs]
        return Effect(updates, [Verdict(status, "by its sign") for status in statuses])


@dataclass(frozen=True)
class Pairs(Stage):
    mixes = True

    def on_updates(self, updates, round):
        fewer = replace(updates, ids=updates.ids[::2], counts=updates.counts[::2])
        return Effect(fewer.map(lambda block: (block[::2] + block[1::2]) / 2))


@dataclass(frozen=True)
class Shrink(Stage):
    by: float = 2.0

    def on_model(self, model, updates, round):
        calls = round.state.get("calls", np.array(0)) + 1
        smaller = {name: array / self.by for name, array in model.items()}
        return Effect(smaller, state={"calls": np.array(calls)}, notes=[f"Shrunk {calls} times."])


def test_clip_then_a_rule_by_hand():
    models = scalars(1, -2, 3, 40, 500)
    outcome = aggregate("clip+fedavg", ZERO, models)
    assert outcome.model["w"] == pytest.approx((1 - 2 + 3 + 3 + 3) / 5)
    assert outcome.verdicts[4].reason == "averaged; its norm of 500 was cut to 3"
    assert outcome.report.protected
    assert aggregate("clip(norm=2.5e+0)+median", ZERO, models).model["w"] == 2.5


def test_a_chain_has_one_spelling():
    assert canonical(" Clip(times=1e+3) + trimmed_mean ") == "clip(times=1000.0)+trimmed-mean"


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("clip", r"no rule .* clip\+median"),
        ("krum+median", "2 rules"),
        ("median+clip", "order in which they act: Clip, Median"),
        ("momentum+median", "order in which they act"),
        ("clip++median", "name on both sides"),
        ("clipp+median", "Did you mean 'clip'"),
        ("median(typo=auto)", "Unknown median option"),
    ],
)
def test_a_bad_chain_is_refused(spec, message):
    for use in (RobustStrategy, lambda own: AnomalyGate(FedAvg(), on_alarm=own)):
        with pytest.raises(InputError, match=message):
            use(spec)


def test_a_users_stage_leaves_clients_out():
    outcome = aggregate(f"{__name__}:Positive+fedavg", ZERO, scalars(1, -50, 3), [1, 1, 1e9])
    assert outcome.model["w"] == pytest.approx((1 + 3 * 3) / 4)
    assert [verdict.status for verdict in outcome.verdicts] == ["accepted", "rejected", "accepted"]
    assert not aggregate([Positive(), "median"], ZERO, scalars(-1, -2, -3)).report.updated


def test_nobody_is_named_after_mixing():
    outcome = aggregate([Pairs(), "krum(f=0)"], ZERO, scalars(0, 2, 1, 3, 3, 5, 90, 10))
    assert outcome.model["w"] == 2  # of the means 1, 2, 4 and 50
    assert {(v.status, v.score) for v in outcome.verdicts} == {("aggregated", None)}


def test_a_stage_treats_the_model_after_the_strategy_which_then_starts_from_it():
    defended, model = Defended(FedAvgM(server_learning_rate=0.5), ["fedavg", Shrink()]), ZERO
    for number, expected in ((1, (0 + 4) / 2), (2, (2 + 4) / 2)):
        model, _ = one_round(
            defended, model, [content({"w": model["w"] + by}) for by in (7, 9)], number
        )
        assert model["w"] == expected
    assert defended.reports[1].notes == ("Shrunk 2 times.",)


def test_a_rule_brings_stages_and_notes_and_its_state_is_left_alone():
    @dataclass(frozen=True)
    class Remembering(Defense):
        stages = (STAGES["momentum"](0.5),)

        def __call__(self, updates, round):
            step, verdicts = updates.median(), [Verdict(Status.AGGREGATED, "")] * len(updates)
            state = {**round.state, "own": step}
            return Outcome(step, verdicts, state, notes=["No reference."], protected=False)

    first = aggregate(Remembering(), ZERO, scalars(1, 2, 3))
    second = aggregate(Remembering(), ZERO, scalars(1, 2, 3), state=first.state)
    assert (second.model["w"], second.state["defense/rule/own"]) == (3, 2)
    assert (second.report.notes, second.report.protected) == (("No reference.",), False)


@pytest.mark.parametrize("stage", [*STAGES, "cap(times=2)+clip+median+momentum", Shrink()])
def test_every_stage_conforms(stage):
    check_defense(stage)


def test_check_defense_names_a_stages_fault():
    class Noisy(Stage):
        def on_step(self, step, updates, round):
            return Effect(step + np.random.default_rng().normal(size=step.size))

    with pytest.raises(AssertionError, match="Noisy gives a result that changes between calls"):
        check_defense(Noisy())


@pytest.mark.parametrize("defense", ROBUST)
def test_one_huge_update_never_wrecks_a_federation_that_loses_a_site(defense):
    for sites in (3, 5, 20):
        *honest, last = trained(BASE, sites)
        evil = {n: a + 1e6 if n.endswith("weight") else a for n, a in last.items()}
        state = None
        for models in ([*honest, evil], [*honest[1:], evil]):
            outcome = aggregate(defense, BASE, models, state=state, **knowledge(defense))
            if outcome.report.protected or sites >= 5:
                assert abs(outcome.model["out.weight"] - BASE["out.weight"]).max() < 10
            state = outcome.state


def test_two_replies_of_three_keep_the_model_but_two_sites_train():
    replies = [*map(content, scalars(1, 1e6))]
    three, two = Thorn(), Thorn()
    assert one_round(three, ZERO, [*replies, None])[0]["w"] == 0
    assert "there were 2, of 3 clients" in three.reports[0].notes[0]
    assert one_round(three, ZERO, replies, 2)[0]["w"] == 0  # the third is not even sampled
    assert one_round(two, ZERO, replies)[0]["w"] > 0
    assert not two.reports[0].protected


@pytest.mark.parametrize("name", ["rlr", "foolsgold"])
def test_the_papers_unbounded_form_is_an_option_and_unprotected(name):
    models = trained(BASE, 20)
    models[0]["out.weight"] = np.random.default_rng(0).normal(0, 1e6, (3, 4))
    outcome = aggregate(f"{name}(clip=none)", BASE, models)
    assert abs(outcome.model["out.weight"]).max() > 1000
    assert not outcome.report.protected
    assert "Not every check could run" in outcome.report.notes[0]


@pytest.mark.parametrize(
    "spec", ["thorn(clip=auto, limit=auto, momentum=AUTO)", "feddlad(iqr=auto)"]
)
def test_auto_means_the_default(spec):
    models = trained(BASE, 9)
    models[0]["out.weight"] += 50
    default = aggregate(spec.partition("(")[0], BASE, models)
    assert_same_model(aggregate(spec, BASE, models).model, default.model)
    assert (
        Thorn(clip="auto").pipeline.rule == Thorn().pipeline.rule != Thorn(clip=None).pipeline.rule
    )


@pytest.mark.parametrize("defense", [*sorted({*ON_ARRAYS} - {"fedavg", "fltrust"}), "gate"])
def test_arrays_that_nobody_changed_alter_no_verdict(defense):
    rng = np.random.default_rng(0)
    before, after = ({name: rng.normal(size=(40, 50))} for name in ("stem", "tail"))
    models = trained(BASE, 10)
    models[0] = {n: 2 * BASE[n] - a if "norm" not in n else a for n, a in models[0].items()}
    found = []
    for sent in (lambda model: model, lambda model: before | model | after):
        strategy = AnomalyGate(FedAvg()) if defense == "gate" else RobustStrategy(defense, seed=0)
        one_round(strategy, sent(BASE), [content(sent(model)) for model in models])
        found.append([(v.status, pytest.approx(v.score)) for v in strategy.reports[0].clients])
    assert [(status, score.expected) for status, score in found[0]] == found[1]


def test_torch_state_dicts_give_one_that_loads():
    import torch

    def make():
        return torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4)).bfloat16()

    base, models = make(), [make().state_dict(keep_vars=True) for _ in range(3)]
    outcome = aggregate("median", base.state_dict(), models, torch.tensor([1, 2, 3]))
    assert [t.dtype for t in outcome.model.values()] == [t.dtype for t in models[0].values()]
    base.load_state_dict(outcome.model)
    assert torch.equal(base[0].weight, torch.stack([m["0.weight"] for m in models]).median(0)[0])


def test_models_that_all_share_one_fault_raise():
    with pytest.raises(
        InputError, match="None of the models can be used: the array 'w' is missing"
    ):
        aggregate("thorn", ZERO, [{"module.w": np.ones(1)}] * 3)
    assert not aggregate("thorn", ZERO, [{}, *scalars(np.nan)]).report.updated
