"""A bad reply costs that client its turn and nothing else, under every defense."""

import io
import pickle

import numpy as np
import pytest
from flwr.app import Array, Error, Message, MetricRecord, RecordDict
from flwr.serverapp.strategy import FedAvg, FedAvgM, FedMedian
from hypothesis import given
from hypothesis import strategies as st

from fedthorn import AnomalyGate, RobustStrategy, aggregate
from tests.strategies.rules import ON_NETWORK, knowledge
from tests.support import assert_same_model, content, network, one_round, trained

BASE = network()
MODELS = trained(BASE, 7)
STOCK = {"gate+FedAvg": FedAvg, "gate+FedAvgM": FedAvgM, "gate+FedMedian": FedMedian}
EVERY_STRATEGY = [*ON_NETWORK, *STOCK]


def strategy(name):
    if name in STOCK:
        return AnomalyGate(STOCK[name]())
    return RobustStrategy(name, seed=0, **knowledge(name))


def with_array(value, name="conv.weight"):
    return content(MODELS[6] | {name: value})


def with_bytes(change):
    reply = content(MODELS[6])
    good = reply["arrays"]["conv.weight"]
    reply["arrays"]["conv.weight"] = Array(good.dtype, good.shape, good.stype, change(good.data))
    return reply


def pickled(_):
    file = io.BytesIO()
    np.save(file, np.full((4, 3), None), allow_pickle=True)
    return file.getvalue()


def faults():
    yield "NaN", with_array(np.full((4, 3), np.nan, "float32"))
    yield "infinity", with_array(np.full((4, 3), -np.inf, "float32"))
    yield "too large", with_array(np.full((4, 3), 1e300))
    yield "missing", content({k: v for k, v in MODELS[6].items() if k != "out.bias"})
    yield "not in the model", with_array(np.zeros(2), "extra")
    for shape in [(5, 3), (1,), (3, 4), (1, 4, 3), ()]:
        yield "shape", with_array(np.zeros(shape, "float32"))
    yield "real numbers", with_array(np.full((4, 3), "text"))
    yield "real numbers", with_array(np.full((4, 3), 1j))
    yield "real numbers", with_bytes(pickled)
    yield "not a NumPy array", with_bytes(lambda _: pickle.dumps([1]))
    yield "not a NumPy array", with_bytes(lambda _: b"")
    yield "disagrees", with_bytes(lambda data: data[:-4])
    yield "disagrees", with_bytes(lambda data: data + b"\0")
    yield "disagrees", with_bytes(lambda data: data.replace(b"(4, 3), }      ", b"(9999999, 3), }"))
    yield "negative", with_array(np.full(4, -1, "float32"), "norm.running_var")
    for count in (0, -900, float("nan"), float("inf"), 10**400, [10]):
        yield "example count", content(MODELS[6], count)
    yield "example count", RecordDict({"arrays": content(MODELS[6])["arrays"]})
    yield "ArrayRecords", RecordDict({"metrics": MetricRecord({"num-examples": 5})})


@pytest.mark.parametrize("name", EVERY_STRATEGY)
def test_the_result_equals_that_of_the_other_six(name):
    """Validation comes before any rule, so a few strategies meet every fault, and the rest some."""
    expected, _ = one_round(strategy(name), BASE, [content(model) for model in MODELS[:6]])
    for cause, reply in list(faults())[:: 1 if name in ("thorn", "fedavg", *STOCK) else 6]:
        guarded = strategy(name)
        model, _ = one_round(guarded, BASE, [*map(content, MODELS[:6]), reply])
        verdict = guarded.reports[0].clients[6]
        assert (verdict.client, verdict.status) == ("106", "invalid"), cause
        assert cause in verdict.reason
        assert_same_model(model, expected)


@given(st.lists(st.tuples(st.integers(0, 175), st.integers(0, 255)), min_size=1, max_size=4))
def test_no_damage_to_the_bytes_can_crash_a_round(damage):
    def damaged(data):
        data = bytearray(data)
        for position, value in damage:
            data[position] = value
        return bytes(data)

    model, _ = one_round(
        strategy("feddlad"), BASE, [*map(content, MODELS[:6]), with_bytes(damaged)]
    )
    assert abs(model["conv.weight"] - BASE["conv.weight"]).max() < 1


@pytest.mark.parametrize("bad", [None, "text", {"conv.weight": [1.0]}, BASE | {"out.bias": None}])
def test_without_flower_validation_is_the_same(bad):
    outcome = aggregate("feddlad", BASE, [bad, *MODELS[:6]], [10] * 7)
    assert outcome.verdicts[0].status == "invalid"
    assert_same_model(outcome.model, aggregate("feddlad", BASE, MODELS[:6]).model)


@pytest.mark.parametrize("name", EVERY_STRATEGY)
def test_huge_values_leave_the_model_finite(name):
    huge = {k: np.full_like(v, 3e38) if v.dtype.kind == "f" else v for k, v in BASE.items()}
    for attackers in (1, 7):
        replies = [*map(content, MODELS[attackers:]), *(content(huge) for _ in range(attackers))]
        with np.errstate(over="raise", invalid="raise"):
            model, _ = one_round(strategy(name), BASE, replies)
        assert all(np.isfinite(array).all() for array in model.values())


@pytest.mark.parametrize("name", EVERY_STRATEGY)
def test_with_no_valid_reply_the_model_is_kept_and_the_record_says_why(name):
    guarded = strategy(name)
    model, _ = one_round(guarded, BASE, [content(model, 0) for model in MODELS])
    assert_same_model(model, BASE)
    assert not guarded.reports[0].updated
    assert "no valid reply" in guarded.reports[0].notes[0]


@pytest.mark.parametrize("name", [name for name in EVERY_STRATEGY if name != "fedavg"])
def test_a_huge_count_is_capped_at_three_times_the_median(name):
    results = [
        one_round(strategy(name), BASE, [content(MODELS[0], count), *map(content, MODELS[1:])])[0]
        for count in (1e12, 30)
    ]
    assert_same_model(*results)


def test_of_two_counts_the_larger_is_capped_too():
    outcome = aggregate(
        "feddlad(clip=false)",
        {"w": np.zeros(1)},
        [{"w": np.zeros(1)}, {"w": np.ones(1)}],
        [10, 1e12],
    )
    assert outcome.model["w"] == pytest.approx(0.75)
    assert "capped at 30" in outcome.verdicts[1].reason


@pytest.mark.parametrize("name", EVERY_STRATEGY)
def test_harmless_oddities_change_nothing(name):
    expected, _ = one_round(strategy(name), BASE, [content(model, loss=1.0) for model in MODELS])
    replies = [
        content(dict(reversed(MODELS[0].items())), loss=1.0),
        content({k: v.astype("float64") for k, v in MODELS[1].items()}, loss=1.0),
        content({k: np.array(v, order="F") for k, v in MODELS[2].items()}, loss=1.0),
        content(MODELS[3], loss=1.0, extra=5),
        content(MODELS[4], loss=[1.0, 2.0]),
        content(MODELS[5], loss=float("nan")),
        content(MODELS[6], loss=1.0),
    ]
    replies[6]["arrays"]["out.bias"].shape = (99,)
    model, metrics = one_round(strategy(name), BASE, replies)
    assert_same_model(model, expected)
    assert {key: pytest.approx(value) for key, value in metrics.items()} == {"loss": 1.0}


@pytest.mark.parametrize("name", ["feddlad", "gate+FedAvg"])
def test_errors_and_silence_are_recorded(name):
    guarded = strategy(name)
    one_round(
        guarded, BASE, [*map(content, MODELS[:5]), None, Error(2, "boom\n\x1b[2J" + "x" * 999)]
    )
    silent, failed = guarded.reports[0].clients[5:]
    assert silent.status == failed.status == "no-reply"
    assert "boom" in failed.reason
    assert failed.reason.isprintable()
    assert len(failed.reason) < 400


@pytest.mark.parametrize("name", ["feddlad", "gate+FedAvg"])
def test_bad_evaluation_replies_do_not_end_the_run(name):
    claims = [
        *[{"num-examples": 10, "accuracy": 0.5}] * 3,
        {"num-examples": 10, "accuracy": [1.0], "extra": 1},
        {"num-examples": -30, "accuracy": 0.9},
        {"accuracy": 0.9},
    ]
    question = Message(RecordDict(), 5, "evaluate")
    replies = [Message(RecordDict({"m": MetricRecord(c)}), reply_to=question) for c in claims]
    assert dict(strategy(name).aggregate_evaluate(1, replies)) == {"accuracy": 0.5}
