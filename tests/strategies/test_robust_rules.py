"""The rules and stages that read only updates, against ByzFL, Flower or a dense version."""

import numpy as np
import pytest
from flwr.server.strategy.aggregate import aggregate_bulyan, aggregate_krum
from flwr.serverapp import strategy as flower
from hypothesis import given, settings
from scipy.spatial.distance import cdist
from sklearn.cluster import KMeans, MeanShift, estimate_bandwidth

from fedthorn import InputError, Outcome, RobustStrategy, Status, Verdict, aggregate
from fedthorn.strategies.defenses.fldetector import hessian_product
from fedthorn.strategies.numerics.clustering import best_split
from tests.strategies.test_baselines import random_round, run, seeds
from tests.support import assert_same_model, content, one_round, trained

few = settings(max_examples=6)


@pytest.fixture(scope="module")
def byzfl():
    return pytest.importorskip("byzfl")


def rows_after(stage, updates, **options):
    """What the rule is shown."""
    seen = []

    def rule(given, round):
        seen.append(given.dense())
        return Outcome(None, [Verdict(Status.AGGREGATED, "")] * len(given))

    run([stage, rule], np.zeros(updates.shape[1]), updates, **options)
    return seen[0]


def clipped(updates):
    norms = np.linalg.norm(updates, axis=1, keepdims=True)
    return updates * np.minimum(1, np.median(norms) / norms)


@few
@given(seeds)
def test_bulyan_matches_flowers_legacy_function(seed):
    base, updates, counts = random_round(seed, clients=15 + seed % 3)
    results = [([update], 1) for update in updates]
    (expected,) = aggregate_bulyan(results, 3, aggregate_krum, to_keep=0)
    delta, kept, _ = run("bulyan", base, updates, counts)
    np.testing.assert_allclose(delta, expected, atol=1e-12)
    assert len(kept) == len(updates) - 6


@few
@given(seeds)
def test_bulyan_in_one_pass_matches_flowers_strategy(seed):
    base = {"a": np.ones((3, 4)), "b": np.zeros(5)}
    models = trained(base, 11 + seed % 2, seed)
    results = [
        one_round(strategy, base, list(map(content, models)))[0]
        for strategy in (
            RobustStrategy("bulyan(one-pass=true)"),
            flower.Bulyan(num_malicious_nodes=2),
        )
    ]
    assert_same_model(*results, atol=1e-9)


def test_bulyan_takes_the_median_of_too_few_and_says_so():
    delta, _, outcome = run("bulyan", [0], [[1], [2], [3], [4], [1e6]])
    assert (delta, outcome.report.protected) == (3, True)
    assert "median" in outcome.report.notes[0]


@pytest.mark.parametrize(
    "spec",
    ["bulyan(f=3)", "bucketing+bulyan(f=2)", "dnc(f=12)", "nnm(f=12)+median", "arc(f=12)+krum"],
)
def test_more_attackers_than_the_round_allows_are_refused(spec):
    with pytest.raises(InputError, match="Choose a smaller f"):
        run(spec, [0], np.arange(12)[:, None])


@few
@given(seed=seeds)
def test_centered_clipping_matches_byzfl_round_after_round(byzfl, seed):
    theirs, state = byzfl.CenteredClipping(L=2, tau=0.7), None
    for number in range(3):
        base, updates, counts = random_round(seed + number)
        spec = "centered-clipping(tau=0.7, iterations=2)"
        delta, _, outcome = run(spec, base, updates, counts, state=state)
        np.testing.assert_allclose(delta, theirs(updates), atol=1e-12)
        state = outcome.state


def test_centered_clipping_clips_to_the_median_distance_by_hand():
    first, _, outcome = run("centered-clipping", [0], [[1], [2], [90]])
    second, _, _ = run("centered-clipping", [0], [[2], [3], [-90]], state=outcome.state)
    assert first == pytest.approx(5 / 3)
    assert second == pytest.approx(5 / 3 + (1 / 3 + 4 / 3 - 4 / 3) / 3)


@few
@given(seed=seeds)
def test_geometric_median_matches_byzfl(byzfl, seed):
    base, updates, counts = random_round(seed)
    updates[0] *= 1e9
    delta, _, _ = run("geometric-median", base, updates, counts)
    np.testing.assert_allclose(delta, byzfl.GeometricMedian(nu=1e-6, T=3)(updates), atol=1e-9)


def test_geometric_median_reaches_the_crossing_of_a_quadrilaterals_diagonals():
    delta, _, _ = run("geometric-median(iterations=500)", [0, 0], [[1, 2], [9, 2], [3, 1], [3, 7]])
    np.testing.assert_allclose(delta, [3, 2], atol=1e-6)


@few
@given(seed=seeds)
def test_nnm_and_arc_match_byzfl(byzfl, seed):
    _, updates, counts = random_round(seed, clients=10)
    for stage, theirs in (("nnm", byzfl.NNM(2)), ("arc", byzfl.ARC(2)), ("arc(f=4)", byzfl.ARC(4))):
        ours = rows_after(stage, updates, counts=counts)
        np.testing.assert_allclose(ours, theirs(updates.copy()), atol=1e-12)


def test_nnm_and_arc_by_hand():
    updates = np.array([[1.0], [2], [3], [-6], [50]])
    assert list(rows_after("nnm", updates)) == [0, 0, 0, 0, 14]
    assert list(rows_after("arc", updates)) == [1, 2, 3, -6, 6]


def test_bucketing_puts_each_client_in_one_bucket_as_byzfl_does(byzfl):
    clients = np.eye(7)
    ours, again = (rows_after("bucketing(size=3)", clients, seed=seed) for seed in (0, 1))
    theirs = byzfl.Bucketing(3)(clients)
    np.testing.assert_allclose(np.sort(ours), np.sort(theirs))
    assert list(np.count_nonzero(ours, axis=0)) == [1] * 7
    assert (ours != again).any()


def test_many_clients_are_paired_off_too():
    rows = rows_after("bucketing", np.eye(60))
    assert (np.sort(rows)[:, -3:] == [0, 0.5, 0.5]).all()
    assert (rows.sum(axis=0) == 0.5).all()


def test_after_bucketing_a_rule_expects_as_many_attackers_and_names_nobody():
    _, updates, _ = random_round(0, clients=20)
    updates[:4] += 1000
    for seed in range(5):
        delta, _, outcome = run("bucketing+multi-krum", np.zeros(40), updates, seed=seed)
        assert abs(delta).max() < 1
        assert {verdict.status for verdict in outcome.verdicts} == {"aggregated"}


@few
@given(seeds)
def test_dnc_matches_a_dense_version(seed):
    base, updates, counts = random_round(seed)
    centred = updates - updates.mean(axis=0)
    best = sorted(np.argsort((centred @ np.linalg.svd(centred).Vh[0]) ** 2)[:12])
    delta, kept, _ = run("dnc(clip=none)", base, updates, counts)
    assert kept == best
    np.testing.assert_allclose(delta, updates[best].mean(axis=0))


def test_dnc_keeps_the_model_if_no_client_passes_every_draw():
    delta, kept, outcome = run("dnc(coordinates=1, repeats=40)", np.zeros(5), np.eye(5))
    assert (delta.any(), kept, outcome.report.updated) == (False, [], False)


@few
@given(seeds)
def test_signguard_matches_a_dense_version(seed):
    base, updates, counts = random_round(seed, clients=10, size=400)
    updates[0], updates[1], updates[2] = -abs(updates[0]), 9 * updates[1], updates[2] / 50
    shares = np.column_stack([(np.sign(updates) == sign).mean(axis=1) for sign in (1, 0, -1)])
    shares /= shares.max(axis=0) + 1e-8
    bandwidth = estimate_bandwidth(shares, quantile=0.5, n_samples=50)
    labels = MeanShift(bandwidth=bandwidth, bin_seeding=True, cluster_all=False).fit_predict(shares)
    best = [at for at in range(3, 10) if labels[at] == np.bincount(labels[labels >= 0]).argmax()]
    delta, kept, _ = run("signguard(window=1)", base, updates, counts)
    assert kept == best
    np.testing.assert_allclose(delta, clipped(updates)[best].mean(axis=0))


def test_signguard_reads_one_stretch_of_the_coordinates():
    updates = np.ones((5, 100))
    updates[0, :50] = -1
    caught = [0 not in run("signguard", np.zeros(100), updates, seed=s)[1] for s in range(16)]
    assert 3 < sum(caught) < 13


@few
@given(seeds)
def test_lasa_matches_a_dense_version(seed):
    shapes = {"a": (4, 2, 3, 3), "b": (20,), "c": (6, 8)}
    _, updates, counts = random_round(seed, size=140)
    parts = dict(zip(shapes, np.split(clipped(updates), [72, 92], axis=1), strict=True))
    floors = np.sort(abs(np.hstack([parts["a"], parts["c"]])))[:, [35]]
    expected = {}
    for name, part in parts.items():
        part = part if name == "b" else np.where(abs(part) > floors, part, 0)
        scores = np.linalg.norm(part, axis=1), (part > 0).sum(axis=1) / (part != 0).sum(axis=1)
        passed = np.logical_and(*(abs(x - np.median(x)) / x.std() < 1 for x in scores))
        expected[name] = part[passed].mean(axis=0).reshape(shapes[name])
    models = [
        {n: part.reshape(shapes[n]) for n, part in zip(shapes, np.split(u, [72, 92]), strict=True)}
        for u in updates
    ]
    base = {name: np.zeros(shape) for name, shape in shapes.items()}
    assert_same_model(aggregate("lasa", base, models, counts).model, expected, atol=1e-12)


@few
@given(seeds)
def test_scope_matches_a_dense_version(seed):
    base, updates, counts = random_round(seed)
    updates[1] = updates[2]
    base[0] = updates[:, 0] = 0
    with np.errstate(invalid="ignore"):
        changes = np.sign(updates) * (abs(updates) / (abs(base + updates) + abs(base))) ** 2
    distances = cdist(*[np.nan_to_num(changes)] * 2, "cosine")
    distances[abs(distances) < 1e-6] = 100
    chain = [distances.sum(axis=1).argmin()]
    while (nearest := distances[chain[-1]].argmin()) not in chain:
        chain.append(nearest)
    delta, kept, _ = run("scope(clip=none)", base, updates, counts, ids="abcdefghijklmno")
    assert kept == sorted(chain)
    np.testing.assert_allclose(delta, np.average(updates[chain], 0, counts[chain]), atol=1e-12)


def test_weak_dp_without_noise_matches_flowers_fixed_clipping():
    base = {"a": np.ones((3, 4)), "b": np.zeros(5)}
    models = trained(base, 6, noise=0.2)
    theirs = flower.DifferentialPrivacyServerSideFixedClipping(flower.FedAvg(), 0, 0.85, 6)
    results = [
        one_round(strategy, base, [content(model, 10 + at) for at, model in enumerate(models)])[0]
        for strategy in (RobustStrategy("weak-dp(norm=0.85, noise=0)"), theirs)
    ]
    assert_same_model(*results, atol=1e-9)


def test_weak_dps_noise_has_the_stated_size_and_spares_frozen_arrays():
    _, updates, _ = random_round(0, size=20_000)
    base = {"frozen": np.ones(5000), "w": np.zeros(20_000)}
    quiet, usual, stated = (
        aggregate(spec, base, [base | {"w": update} for update in updates]).model
        for spec in ("weak-dp(noise=0)", "weak-dp", "weak-dp(noise=0.025)")
    )
    median = np.median(np.linalg.norm(updates, axis=1))
    np.testing.assert_allclose(quiet["w"], clipped(updates).mean(axis=0))
    assert np.linalg.norm(usual["w"] - quiet["w"]) == pytest.approx(median, 0.03)
    assert np.std(stated["w"] - quiet["w"]) == pytest.approx(0.025, 0.03)
    assert (usual["frozen"] == 1).all()


def bfgs(moves, changes):
    """The Hessian estimate as a whole matrix, one textbook update at a time."""
    hessian = np.eye(moves.shape[1]) * (changes[-1] @ moves[-1]) / (moves[-1] @ moves[-1])
    for s, y in zip(moves, changes, strict=True):
        along = hessian @ s
        hessian = hessian - np.outer(along, along) / (s @ along) + np.outer(y, y) / (y @ s)
    return hessian


@few
@given(seeds)
def test_fldetectors_parts_match_bfgs_and_k_means(seed):
    rng = np.random.default_rng(seed)
    moves, vector = rng.normal(size=(4, 9)), rng.normal(size=9)
    changes = -moves * rng.uniform(0.5, 2, 9)
    np.testing.assert_allclose(
        hessian_product(moves, changes, vector), bfgs(moves, changes) @ vector
    )
    theirs = KMeans(2, n_init=20, random_state=0).fit(vector[:, None])
    higher = theirs.labels_ == theirs.cluster_centers_.argmax()
    assert best_split(vector) == (vector[higher].min(), pytest.approx(theirs.inertia_))


def descend(spec, rounds, *, liars=0, away=lambda number: ()):
    """Twelve clients step towards their own goals, and liars add noise of the same length."""
    rng = np.random.default_rng(0)
    goals, pace = rng.normal(3, 1, (12, 30)), rng.uniform(0.05, 0.2, 30)
    model, state, history = np.zeros(30), None, []
    for number in range(1, rounds + 1):
        updates = pace * (goals - model) + rng.normal(0, 0.005, goals.shape)
        updates[:liars] += rng.normal(0, updates.std(), (liars, 30))
        here = np.setdiff1d(np.arange(12), away(number))
        delta, kept, outcome = run(spec, model, updates[here], ids=here, state=state)
        history.append((model, updates, delta, list(here[kept]), outcome))
        model, state = model + delta, outcome.state
    return history


def test_fldetectors_scores_match_a_dense_version():
    models, updates, steps, _, outcomes = zip(
        *descend("fldetector(window=3, warmup=5)", 8, liars=3), strict=True
    )
    shares = []
    for t in range(5, 8):
        moves, changes = np.diff(models[t - 4 : t], axis=0), np.diff(steps[t - 4 : t], axis=0)
        predicted = updates[t - 1] + bfgs(moves, changes) @ (models[t] - models[t - 1])
        errors = np.linalg.norm(predicted - updates[t], axis=1)
        shares.append(errors / errors.sum())
    scores = [verdict.score for verdict in outcomes[-1].verdicts]
    np.testing.assert_allclose(scores, np.mean(shares, axis=0), rtol=1e-3)


@pytest.mark.parametrize("spec", ["fldetector", "fldetector(coordinates=20)"])
def test_fldetector_waits_and_then_drops_liars_even_if_clients_miss_rounds(spec):
    history = descend(spec, 9, liars=3, away=lambda number: [number % 12, (5 + number) % 12])
    assert [len(kept) for *_, kept, _ in history[:5]] == [10] * 5
    assert history[-1][3] == [3, 4, 5, 6, 7, 8, 10, 11]
