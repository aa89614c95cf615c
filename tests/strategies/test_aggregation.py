import subprocess
import sys
from dataclasses import dataclass, field, replace

import numpy as np
import pytest
from flwr.app import ConfigRecord, Error, Message
from flwr.proto.node_pb2 import NodeInfo
from hypothesis import given
from hypothesis import strategies as st

import fedthorn
from fedthorn import (
    FedDLAD,
    InputError,
    Outcome,
    RobustStrategy,
    Status,
    Verdict,
    aggregate,
    check_defense,
)
from fedthorn.strategies.core.layout import Layout
from fedthorn.strategies.core.validation import Submission, admit
from fedthorn.strategies.defenses import DEFENSES
from fedthorn.strategies.flower.names import registered_names
from fedthorn.strategies.flower.wire import decode, encode
from tests.strategies.rules import ON_NETWORK, knowledge
from tests.support import Grid, assert_same_model, content, network, trained

BASE = network()
QUICK_SNOWBALL = "snowball(warmup=0, initial-epochs=3, tuning-epochs=1, hidden=8)"


def combine(defense, base, models, **options):
    return aggregate(defense, base, models, **knowledge(defense), **options)


@pytest.mark.parametrize("defense", [*DEFENSES, QUICK_SNOWBALL])
def test_every_defense_conforms(defense):
    check_defense(defense)


def broken(step):
    @dataclass(frozen=True)
    class Broken:
        calls: list = field(default_factory=list)

        def __call__(self, updates, round):
            self.calls.append(1)
            return Outcome(step(self, updates), [Verdict(Status.ACCEPTED, "")] * len(updates))

    return Broken()


def mean(updates):
    return updates.combine(updates.shares())


@pytest.mark.parametrize(
    ("fault", "step"),
    [
        ("same seed", lambda self, u: mean(u) * len(self.calls)),
        ("block size", lambda self, u: u.reduce(lambda block: block.mean(0) - block.mean())),
        ("order of clients", lambda self, u: u.combine(np.eye(len(u))[0])),
        ("writes to its inputs", lambda self, u: u.models[0]["out.bias"].fill(0)),
        ("not finite for zero updates", lambda self, u: mean(u) / u.norms.max()),
        ("fails on 1 client", lambda self, u: mean(u) * np.sort(u.norms)[1]),
    ],
)
def test_check_defense_names_the_broken_rule(fault, step):
    with pytest.raises(AssertionError, match=fault), np.errstate(all="ignore"):
        check_defense(broken(step))


@given(st.integers(1, 6), st.lists(st.integers(0, 9), min_size=1, max_size=5), st.integers(1, 20))
def test_updates_equal_the_dense_matrix(clients, sizes, width):
    rng = np.random.default_rng(0)
    base = {f"p{at}": rng.normal(size=(size, 2)) for at, size in enumerate([*sizes, 1])}
    models, layout = trained(base, clients), Layout.of(base)
    dense = np.array([np.concatenate([(m[k] - base[k]).ravel() for k in base]) for m in models])
    updates = admit(base, layout, [Submission(str(i), m, 1) for i, m in enumerate(models)]).updates
    updates = replace(updates, block_columns=width)
    weights, vector = rng.normal(size=clients), rng.normal(size=dense.shape[1])
    np.testing.assert_allclose(updates.gram(), dense @ dense.T)
    np.testing.assert_allclose(updates.dot(vector), dense @ vector)
    np.testing.assert_allclose(updates.combine(weights), weights @ dense)
    np.testing.assert_allclose(
        updates.scaled(weights).take([0]).norms, abs(weights[0]) * np.linalg.norm(dense[0])
    )
    np.testing.assert_allclose(
        updates.layers(f"p{len(sizes)}").combine(weights), weights @ dense[:, -2:]
    )


@pytest.mark.parametrize("defense", ON_NETWORK)
def test_buffers_keep_their_form_and_take_the_median(defense):
    models = trained(BASE, 7)
    models[0] |= {"norm.running_mean": np.full(4, 1e6, "float32")}
    model = combine(defense, BASE, models).model
    assert [(k, v.shape, v.dtype) for k, v in model.items()] == [
        (k, v.shape, v.dtype) for k, v in BASE.items()
    ]
    assert model["norm.num_batches_tracked"] == 4
    expected = np.median([m["norm.running_mean"] for m in models], axis=0)
    np.testing.assert_allclose(model["norm.running_mean"], expected)


@pytest.mark.parametrize("means", [(0, 2), (2, 0)])
def test_two_running_means_meet_in_the_middle(means):
    models = [BASE | {"norm.running_mean": np.full(4, mean, "float32")} for mean in means]
    assert list(aggregate("feddlad", BASE, models).model["norm.running_mean"]) == [1] * 4


@pytest.mark.parametrize(
    "defense", ["feddlad(mu=0)", "flame(noise=1)", "rlr(rate=2)", "alignins(rate=2)"]
)
@pytest.mark.parametrize(
    "names",
    [
        ["w", "bn.weight", "bn.bias", "bn.running_mean", "bn.running_var"],
        ["kernel", "gamma", "beta", "bn/moving_mean:0", "bn/moving_variance:0"],
        ["0", "1", "2", "3", "4"],
        ["0", "1"],
    ],
)
def test_variances_stay_positive(defense, names):
    base = {name: np.ones(4 if at else (3, 4)) for at, name in enumerate(names)}
    base[names[-1]] = np.full(4, 0.01)
    models = [model | {names[-1]: np.full(4, 0.001)} for model in trained(base, 9)]
    assert (aggregate(defense, base, models).model[names[-1]] > 0).all()


def test_a_plain_list_gives_the_same_result_as_named_arrays():
    from fedthorn.tasks.images.networks import small_cnn

    named = {k: v.numpy() for k, v in small_cnn((1, 8, 8), 10).state_dict().items()}
    assert len(Layout.of(named).buffers) == 6
    models = trained(named, 7)
    numbered = [{str(at): a for at, a in enumerate(m.values())} for m in (named, *models)]
    by_name, by_place = (
        aggregate("feddlad", named, models),
        aggregate("feddlad", numbered[0], numbered[1:]),
    )
    assert_same_model(dict(zip(named, by_place.model.values(), strict=True)), by_name.model)


def test_buffers_can_be_named():
    models = [{"w": np.full(2, v), "stat": np.full(2, v)} for v in (1.0, 2.0, 9.0)]
    model = aggregate("fedavg", models[0], models, buffers=["st*"]).model
    assert (model["w"][0], model["stat"][0]) == (4, 2)
    with pytest.raises(InputError, match="matches no array"):
        aggregate("fedavg", models[0], models, buffers=["typo"])


FEWEST_REPLIES = {
    **{name: 3 for name in ON_NETWORK if name not in ("fedavg", "fltrust", "thorn")},
    **dict.fromkeys(["krum", "multi-krum", "trimmed-mean", "multimetrics"], 5),
    "trimmed-mean(beta=0.1)": 10,
    "snowball": 4,
    "rlr": 8,
    "rlr(theta=2)": 3,
    "clip+fedavg": 3,
}


def test_thorn_without_clean_examples_runs_its_checks_from_three_replies():
    reports = [combine("thorn", BASE, trained(BASE, n)).report for n in (2, 3, 4, 5)]
    assert [report.protected for report in reports] == [False, True, True, True]
    assert "it takes 3 valid replies" in str(reports[0])


@pytest.mark.parametrize(("defense", "fewest"), FEWEST_REPLIES.items())
def test_a_round_that_cannot_outvote_one_attacker_says_so(defense, fewest):
    below, at = (combine(defense, BASE, trained(BASE, n)).report for n in (fewest - 1, fewest))
    is_ready = defense not in ("fldetector", "indicator")  # these judge nobody in round 1
    assert (below.protected, at.protected) == (False, is_ready)
    assert ("Not every check" not in str(at)) == is_ready
    assert "fedavg" in defense or f"could run: it takes {fewest} valid replies" in str(below)


def test_fltrust_protects_a_single_reply_and_fedavg_none():
    assert combine("fltrust", BASE, trained(BASE, 1)).report.protected
    assert not combine("fedavg", BASE, trained(BASE, 24)).report.protected


@pytest.mark.parametrize("defense", ON_NETWORK)
@pytest.mark.parametrize("model", [BASE, trained(BASE, 1)[0]], ids=["zero", "identical"])
def test_equal_updates_give_a_finite_repeatable_result(defense, model):
    first, second = (combine(defense, BASE, [model] * 25).model for _ in range(2))
    assert_same_model(first, second)
    assert all(np.isfinite(array).all() for array in first.values())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: aggregate("fedlad", BASE, [BASE]), "Did you mean 'feddlad'"),
        (lambda: aggregate("median", BASE, [BASE], [1, 2]), "1 models but 2 counts"),
        (lambda: aggregate("median", BASE, [BASE, BASE], ids="aa"), "different names"),
        (lambda: aggregate("median", {"w": np.array([np.nan])}, []), "finite"),
        (lambda: FedDLAD(mu=-1), "mu=-1"),
    ],
)
def test_the_callers_mistakes_are_named(call, message):
    with pytest.raises(InputError, match=message):
        call()


def test_feddlad_replaces_fedavg_in_flowers_own_loop():
    def answer(node, message):
        model = trained(dict(decode(message.content["weights"])), 9)[node - 10]
        return content(model | {"out.weight": model["out.weight"] + 50} if node == 10 else model)

    seen = []
    strategy = FedDLAD(
        pardon=0, fraction_evaluate=0, arrayrecord_key="weights", on_round=seen.append
    )
    result = strategy.start(Grid(range(10, 19), answer), encode(BASE), num_rounds=3)
    assert seen == strategy.reports
    assert [report.round for report in seen] == [1, 2, 3]
    assert all(report.excluded[0].client == "10" for report in seen)
    assert abs(decode(result.arrays)["out.weight"] - BASE["out.weight"]).max() < 2


def test_an_error_from_the_superlink_is_charged_to_the_node_that_was_asked():
    strategy = RobustStrategy("median")
    messages = strategy.configure_train(1, encode(BASE), ConfigRecord(), Grid([7, 8], None))
    messages[0].metadata.__dict__["_message_id"] = "first"
    reply = Message(Error(5, "node unavailable"), reply_to=messages[0])
    reply.metadata.__dict__["_src_node_id"] = 1
    strategy.aggregate_train(1, [reply])
    reasons = {verdict.client: verdict.reason for verdict in strategy.reports[0].clients}
    assert reasons.keys() == {"7", "8"}
    assert "unavailable" in reasons[str(messages[0].metadata.dst_node_id)]


def test_nodes_that_share_a_registered_name_stay_apart():
    grid = Grid([], None)
    named = [(1, "lab", b"a"), (2, "lab", b"b"), (3, "clinic", b"c"), (4, "", b"d")]
    grid.get_nodes = lambda: [
        NodeInfo(node_id=n, name=name, public_key=key) for n, name, key in named
    ]
    names = registered_names(grid)
    assert names[3] == "clinic"
    assert len(set(names.values())) == 3


def test_the_public_names_do_not_import_torch():
    code = (
        "from fedthorn import *; AnomalyGate(FedDLAD()); import sys; print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
    assert {"AnomalyGate", "FedDLAD", "RobustStrategy", "aggregate"} <= set(fedthorn.__all__)
