"""What makes aggregation fast changes no result, and holds on to no reply."""

import gc
import tracemalloc
import weakref
from dataclasses import replace

import numpy as np
import pytest
from flwr.app import Array
from flwr.serverapp.strategy import FedAvg
from hypothesis import given
from hypothesis import strategies as st
from pyod.models.cof import COF
from threadpoolctl import threadpool_limits

from fedthorn import AnomalyGate, FedDLAD, RobustStrategy, aggregate
from fedthorn.strategies.core import direct
from fedthorn.strategies.core.layout import Layout
from fedthorn.strategies.core.updates import Updates
from fedthorn.strategies.core.validation import Submission, admit
from fedthorn.strategies.defenses.feddlad import outlier_factors
from fedthorn.strategies.flower.wire import decode, encode
from fedthorn.strategies.numerics.compiled import ranked_by_network
from fedthorn.strategies.numerics.geometry import NETWORK_ROWS
from fedthorn.strategies.numerics.linear import Blend
from tests.strategies.test_feddlad import dense_feddlad
from tests.support import Grid, content, network, one_round, run_here, trained


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@given(st.integers(1, 300) | st.just(NETWORK_ROWS), st.integers(1, 70), st.integers(0, 1000))
def test_the_network_finds_any_ranks(dtype, rows, columns, seed):
    rng = np.random.default_rng(seed)
    block = rng.normal(size=(rows, columns)).round(1).astype(dtype)  # with ties
    ranks = tuple(rng.integers(rows, size=3).tolist())
    np.testing.assert_array_equal(ranked_by_network(block, ranks), np.sort(block, 0)[list(ranks)])


@pytest.mark.parametrize("rows", range(1, 17))
def test_the_network_sorts_every_column_of_zeros_and_ones(rows):
    """By the zero-one principle, it then sorts anything."""
    block = (np.arange(2**rows) >> np.arange(rows)[:, None] & 1).astype(float)
    np.testing.assert_array_equal(ranked_by_network(block, tuple(range(rows))), np.sort(block, 0))


@pytest.mark.parametrize("dtype", ["float32", ">f8", "int64", "bool"])
@pytest.mark.parametrize("shape", [(), (0, 2), (5,), (3, 4)])
def test_our_encoding_is_flowers(dtype, shape):
    array = np.arange(np.prod(shape)).reshape(shape).astype(dtype)
    ours, theirs = encode({"a": array})["a"], Array(array)
    assert (ours.dtype, ours.shape, ours.stype) == (theirs.dtype, theirs.shape, theirs.stype)
    assert ours.data == theirs.data
    np.testing.assert_array_equal(encode({"a": array.T})["a"].numpy(), array.T)


@pytest.fixture(scope="module")
def large_round():
    """Several blocks, which cross from one tensor into the next."""
    rng = np.random.default_rng(0)
    base = rng.normal(size=45_000)
    models = base + rng.normal(0.02, 0.1, (25, base.size)) * rng.uniform(0.5, 2, (25, 1))
    return base, models, rng.integers(50, 100, 25)


def combined(defense, base, models, counts):
    def as_model(values):
        return dict(zip("abc", np.split(values, [7, 30_001]), strict=True))

    outcome = aggregate(defense, as_model(base), [as_model(model) for model in models], counts)
    return np.concatenate(list(outcome.model.values()))


def test_a_large_round_equals_the_dense_versions(large_round):
    _, models, _ = large_round
    expected = {
        "feddlad": dense_feddlad(*large_round, True, True, True, "flip", 3),
        "median": np.median(models, axis=0),
        "trimmed-mean": np.sort(models, axis=0)[5:20].mean(axis=0),
    }
    for defense, model in expected.items():
        np.testing.assert_allclose(combined(defense, *large_round), model, rtol=0, atol=1e-12)


@pytest.mark.parametrize("defense", ["feddlad", "thorn", "multi-krum", "trimmed-mean", "fedavg"])
def test_the_number_of_threads_changes_no_byte(defense, large_round, monkeypatch):
    results = set()
    for threads in (1, 2, 7):
        monkeypatch.setattr(
            "fedthorn.strategies.numerics.threads.cores", lambda threads=threads: threads
        )
        with threadpool_limits(threads):
            results.add(combined(defense, *large_round).tobytes())
    assert len(results) == 1


def test_outlier_factors_of_many_clients_match_pyod():
    points = np.random.default_rng(0).normal(size=(150, 5))
    expected = COF(n_neighbors=149).fit(points).decision_scores_
    np.testing.assert_allclose(outlier_factors(points), expected)


def updates_of(base, models) -> Updates:
    submissions = [Submission(str(at), model, 1) for at, model in enumerate(models)]
    return admit(base, Layout.of(base), submissions).updates


@pytest.mark.parametrize(("clients", "size"), [(1, 9), (6, 50), (25, 30_000), (300, 2_000)])
@pytest.mark.parametrize("odd_one", [np.float32, np.float64, np.float16])
def test_ranking_the_models_themselves_loses_no_precision(clients, size, odd_one):
    rng = np.random.default_rng(clients)
    base, models = 1e4 * rng.random(size, np.float32), list(rng.random((clients, size), np.float32))
    models[0] = rng.random(size).astype(odd_one)
    updates = updates_of({"w": base}, [{"w": model} for model in models])
    exact, cut = np.sort(np.array(models, float) - base, axis=0), clients // 5
    np.testing.assert_allclose(updates.median(), np.median(exact, axis=0), rtol=1e-15)
    trimmed = exact[cut : clients - cut].mean(axis=0)
    np.testing.assert_allclose(updates.trimmed_mean(cut), trimmed, rtol=1e-14)


def test_a_users_rule_sees_the_blocks_one_after_another():
    base = {"w": np.zeros(500)}
    updates, rng = replace(updates_of(base, [base]), block_columns=3), np.random.default_rng(0)
    noise = updates.reduce(lambda block: rng.random(block.shape[1]))
    np.testing.assert_array_equal(noise, np.random.default_rng(0).random(500))


@given(st.lists(st.integers(0, 30), min_size=1, max_size=5), st.integers(1, 40))
def test_a_sample_holds_different_columns_of_the_whole(sizes, limit):
    base = {f"p{at}": np.zeros(size) for at, size in enumerate([*sizes, 1])}
    numbers = np.split(np.arange(sum(sizes) + 1.0), np.cumsum(sizes))
    whole = updates_of(base, [dict(zip(base, numbers, strict=True))])
    (drawn,) = whole.sampled(limit, np.random.default_rng(limit)).dense()
    assert len(set(drawn)) == len(drawn) == min(limit, whole.size)
    assert set(drawn) <= set(range(whole.size))


@pytest.mark.parametrize(
    "make",
    [
        FedDLAD,
        RobustStrategy,
        lambda: RobustStrategy("median"),
        lambda: RobustStrategy("multi-krum"),
        lambda: AnomalyGate(RobustStrategy("fedavg")),
    ],
)
def test_the_updates_are_never_copied_into_one_matrix(make, monkeypatch):
    monkeypatch.setattr("fedthorn.strategies.numerics.threads.cores", lambda: 2)
    rng = np.random.default_rng(0)
    shapes = {"a": (300, 300), "b": (300, 300), "out": (60, 300)}
    base, *models = (
        {name: rng.random(shape, "float32") for name, shape in shapes.items()} for _ in range(101)
    )
    answers = [content(model) for model in models]
    one_round(make(), base, answers[:50])  # imports and compilation
    tracemalloc.start()
    one_round(make(), base, answers)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 40e6  # the replies are 79 MB


@pytest.fixture
def replies_alive(monkeypatch):
    """Notes each reply, and fails if one from an earlier round is still held."""
    monkeypatch.setattr("fedthorn.strategies.flower.defended.COLLECT_AFTER_BYTES", 100)
    rounds = {}

    def note(number, reply):
        assert not any(ref() for ref in rounds.get(number - 1, ()))
        rounds.setdefault(number, []).append(weakref.ref(next(iter(reply["arrays"].values()))))
        return reply

    gc.disable()  # a cycle would hold gigabytes until the collector happened to run
    yield note
    gc.enable()
    assert len(rounds) == 3


@pytest.mark.parametrize("wrap", [lambda s: s, AnomalyGate])
@pytest.mark.parametrize("kind", [FedDLAD, RobustStrategy])
def test_flowers_loop_lets_a_rounds_replies_go(kind, wrap, replies_alive):
    def answer(node, message):
        model = trained(dict(decode(message.content["arrays"])), 6)[node - 10]
        return replies_alive(message.content["config"]["server-round"], content(model))

    wrap(kind(fraction_evaluate=0)).start(Grid(range(10, 16), answer), encode(network()), 3)


def test_our_loop_lets_a_rounds_replies_go(tmp_path, replies_alive):
    settings = {"clients": 5, "rounds": 3, "samples_per_client": 20, "gate": "default"}
    run_here(tmp_path, lambda _, number, reply: replies_alive(number, reply), **settings)


def test_a_wrapped_or_derived_strategy_still_gets_the_real_grid_and_a_list():
    seen = []

    class Derived(AnomalyGate):
        def configure_train(self, server_round, arrays, config, grid):
            seen.append(grid)
            return super().configure_train(server_round, arrays, config, grid)

        def aggregate_train(self, server_round, replies):
            seen.append(len(replies))
            return super().aggregate_train(server_round, replies)

    grid = Grid(range(10, 16), lambda node, message: content(network()))
    Derived(FedAvg(fraction_evaluate=0)).start(grid=grid, initial_arrays=encode(network()))
    assert seen == [grid, 6] * 3


@pytest.mark.parametrize("compiled", [False, True])
def test_sums_through_scalings_choices_and_blends_equal_the_dense_ones(monkeypatch, compiled):
    monkeypatch.setattr(direct, "WORTHWHILE_VALUES", 1 if compiled else 10**9)
    monkeypatch.setattr(direct, "PIECE", 5)
    rng = np.random.default_rng(0)
    base = {
        name: rng.normal(size=size).astype("float32")
        for name, size in zip("abc", (13, 0, 4), strict=True)
    }
    models = trained(base, 6)
    layout = Layout.of(base)
    updates = admit(base, layout, [Submission(str(i), m, 1) for i, m in enumerate(models)]).updates
    dense = np.array([layout.flatten(model) - layout.flatten(base) for model in models])
    centre, factors, shares = rng.normal(size=17), rng.normal(size=6), rng.normal(size=(3, 3))
    np.testing.assert_allclose(updates.norms, np.linalg.norm(dense, axis=1))
    np.testing.assert_allclose(updates.distances(centre), np.linalg.norm(dense - centre, axis=1))
    np.testing.assert_allclose(updates.combine(factors), factors @ dense)
    view = updates.scaled(factors).take([4, 1, 4]).map(Blend(shares))
    expected = shares @ (factors[:, None] * dense)[[4, 1, 4]]
    np.testing.assert_allclose(view.dense(), expected)
    np.testing.assert_allclose(view.combine([2, 0, -1]), 2 * expected[0] - expected[2])
    np.testing.assert_allclose(view.map(np.abs).combine([2, 0, -1]), [2, 0, -1] @ abs(expected))


def test_norms_taken_during_validation_refuse_the_same_replies_and_fit_every_view(monkeypatch):
    base = network()
    models = trained(base, 9)
    models[0]["out.bias"][1], models[1]["conv.weight"][0, 0] = np.nan, -np.inf
    models[2]["out.weight"] = models[2]["out.weight"].T
    models[3]["conv.bias"] = [0.0] * 4
    models[4]["out.weight"] = np.asfortranarray(models[4]["out.weight"])
    models[5]["out.bias"][:] = np.finfo("float32").max
    models[8]["out.bias"] = models[8]["out.bias"].astype(float)
    arrivals = [Submission(str(at), model, 1) for at, model in enumerate(models)]
    plain = admit(base, Layout.of(base), arrivals)
    monkeypatch.setattr(direct, "WORTHWHILE_VALUES", 1)
    intake = admit(base, Layout.of(base), arrivals)
    assert intake.refused == plain.refused
    assert [verdict.client for verdict in intake.refused] == list("0123")
    some = intake.updates.take([3, 0, 1])
    assert direct.known_squares(some.models, some.base, some.layout) is not None
    for view in (
        *(intake.updates, some, some.layers("out.*"), some.scaled(np.arange(3.0))),
        *(some.at({"conv.weight": np.array([1, 5])}), replace(some, base=models[6])),
    ):
        np.testing.assert_allclose(view.norms, np.linalg.norm(view.dense(), axis=1))
