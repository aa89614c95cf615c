import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from scipy.spatial.distance import cosine

from fedthorn import InputError, Thorn, aggregate
from tests.support import content, network, one_round, trained

SIZE = 3000
BASE = np.zeros(SIZE)


def honest(seed, clients=20):
    rng = np.random.default_rng(seed)
    drift = np.random.default_rng(0).normal(0, 0.5, SIZE)
    return (drift + rng.logistic(0, 0.6, (clients, SIZE))) * rng.uniform(0.7, 1.3, (clients, 1))


def spiky(updates):
    updates = updates.copy()
    updates[:3, :2] += 30
    return updates


def tidy(updates):
    updates = updates.copy()
    q1, q3 = np.percentile(updates, [25, 75], axis=0)
    updates[:3] = np.clip(updates[:3], q1, q3)
    return updates


def contrary(updates):
    return updates * np.where(np.arange(len(updates)) < 3, -1, 1)[:, None]


def step(updates, counts=None, defense="thorn", **options):
    return aggregate(defense, {"w": BASE}, [{"w": u} for u in updates], counts, **options)


def rejected(outcome):
    return [verdict.client for verdict in outcome.verdicts if verdict.status == "rejected"]


def most_suspect(outcome, count):
    """Of those left out. A first turn is noisy, so an honest client may be among the rest."""
    return sorted(sorted(rejected(outcome), key=lambda c: -outcome.verdicts[int(c)].score)[:count])


def dense_thorn(rounds, counts):
    """The rule for many clients, where no majority is beyond the limit."""
    history, scores, last = [], np.zeros(len(counts)), 0
    for updates in rounds:
        norms, peers = np.linalg.norm(updates, axis=1), scores <= 2
        unit = updates / norms[:, None]
        measures, distances, group = [], [], sorted(np.flatnonzero(peers), key=str)
        for row, own in enumerate(unit):
            compared = unit[group if peers[row] else [row, *group[1:]]]
            q1, median, q3 = np.percentile(compared, [25, 50, 75], axis=0)
            residuals = abs(own - median) / (q3 - q1 + 0.1 / SIZE**0.5)
            clamped = np.minimum(residuals, 3)
            kurtosis = np.mean(clamped**4) / np.mean(clamped**2) ** 2
            measures.append([np.log(residuals.max()), np.log(kurtosis), 1 - cosine(own, median)])
            distances.append(np.mean(clamped**2))
        usual = np.array(measures)[peers]
        spread = np.maximum(
            [0.2, 2 / SIZE**0.5, 2 / SIZE**0.5], 1.4826 * stats.median_abs_deviation(usual)
        )
        found = (measures - np.median(usual, axis=0)) / spread
        found[(distances > np.median(np.array(distances)[peers])) & (found[:, 1] < 0), 1] = 0
        found[:, 2] *= np.clip(norms / (1.5 * np.median(norms)), 1, 3)
        history.append(np.clip(found, -6, 6))
        pooled = np.average(history, axis=0, weights=0.7 ** np.arange(len(history))[::-1])
        scores = (pooled * [1, -1, -0.8]).max(axis=1, initial=0)
        kept = scores <= 2
        q1, q3 = np.percentile(unit[kept], [25, 75], axis=0)
        unit = np.where(abs(unit - (q1 + q3) / 2) > 1.5 * (q3 - q1), -unit, unit)
        clipped = (
            unit * np.minimum(norms, 1.5 * min(np.median(norms), np.median(norms[kept])))[:, None]
        )
        last = np.average(clipped[kept], axis=0, weights=counts[kept]) + 0.5 * last
        yield last, scores


@settings(max_examples=8)
@given(st.integers(0, 1000), st.integers(16, 25))
def test_matches_a_dense_version(seed, clients):
    changes = [spiky, tidy, tidy, contrary]
    rounds = [change(honest(seed + at, clients)) for at, change in enumerate(changes)]
    rounds[1][-1] *= 9
    counts, state = np.random.default_rng(seed).integers(50, 100, clients), None
    for updates, (delta, scores) in zip(rounds, dense_thorn(rounds, counts), strict=True):
        outcome = step(updates, counts, state=state)
        np.testing.assert_allclose([v.score for v in outcome.verdicts], scores, atol=1e-9)
        np.testing.assert_allclose(outcome.model["w"], delta, atol=1e-6)
        state = outcome.state


@pytest.mark.parametrize(
    ("change", "word"), [(spiky, "spikier"), (tidy, "tidier"), (contrary, "contrary")]
)
def test_each_kind_of_attacker_is_left_out_and_told_why(change, word):
    outcome = step(change(honest(1)))
    assert most_suspect(outcome, 3) == ["0", "1", "2"]
    assert all(word in v.reason and v.weight == 0 for v in outcome.verdicts[:3])
    unwatched = step(change(honest(1)), defense=f"thorn({change.__name__}=0)")
    assert not any(word in verdict.reason for verdict in unwatched.verdicts)


@pytest.mark.parametrize("clients", [6, 10, 25])
def test_few_honest_turns_are_left_out(clients):
    state, left_out = None, 0
    for seed in range(20):
        outcome = step(honest(seed, clients), state=state)
        state, left_out = outcome.state, left_out + len(rejected(outcome))
    assert left_out <= 0.03 * 20 * clients


@pytest.mark.parametrize("clients", [10, 13, 20, 25])
def test_history_follows_the_name_and_a_client_that_mends_its_ways_returns(clients):
    names, state = [f"site{at}" for at in range(clients)], None
    for seed in range(4):
        state = step(tidy(honest(seed, clients)), ids=names, state=state).state
    turns = []
    for seed in range(4, 10):
        outcome = step(honest(seed, clients), ids=names[::-1], state=state)
        state = outcome.state
        turns.append("site0" in rejected(outcome))
    assert turns[0]
    assert not turns[-1]


@pytest.mark.parametrize("clients", [5, 6, 10])
def test_a_lone_reversed_update_is_named_even_among_few(clients):
    updates = honest(0, clients)
    updates[2] *= -1
    assert most_suspect(step(updates), 1) == ["2"]


def test_a_trigger_word_stands_out_among_rare_words():
    """Everyone moves the common rows of a vocabulary, and a few rare rows a little."""
    rng = np.random.default_rng(0)
    tables = rng.normal(size=(10, 3000, 16)) * (rng.random((10, 3000, 1)) < 0.05)
    tables[:, :300] = 2 * rng.normal(size=(10, 300, 16)) + rng.normal(size=(300, 16))
    tables[[3, 4], 1234] = 8 * rng.choice([-1, 1], 16)
    outcome = aggregate("thorn", {"w": 0 * tables[0]}, [{"w": table} for table in tables])
    assert rejected(outcome) == ["3", "4"]


def test_a_memory_of_kurtosis_alone_still_counts():
    """Checkpoints of format 1 may hold just that."""
    assert "4" not in rejected(step(honest(1)))
    assert "4" in rejected(step(honest(1), state={"kurtosis/4": np.array([-18.0, 3.0])}))


@given(st.integers(5, 15), st.integers(0, 1000))
def test_a_majority_is_always_kept(clients, seed):
    outcome = step(honest(seed, clients), defense="thorn(limit=0.001)")
    assert 0 < len(rejected(outcome)) < clients / 2


@given(st.integers(5, 12), st.sampled_from([1e-30, 1e6, 1e37]))
def test_one_scaled_update_cannot_set_the_size_of_the_step(clients, scale):
    updates = honest(0, clients)
    usual = np.linalg.norm(step(updates).model["w"])
    updates[0] *= scale
    assert 0.5 < np.linalg.norm(step(updates).model["w"]) / usual < 1.6


@pytest.mark.parametrize("clients", [3, 4])
def test_the_fewest_still_outvote_one_who_also_lies_about_its_count(clients):
    updates = honest(0, clients)
    updates[0] *= -100
    outcome = step(updates, [1e9] + [1] * (clients - 1))
    assert rejected(outcome) == ["0"]
    np.testing.assert_allclose(outcome.model["w"], updates[1:].mean(axis=0))
    assert not outcome.report.protected
    assert "reference=" in outcome.report.notes[0]


def test_a_small_model_does_not_make_honest_clients_look_odd():
    rng, state, left_out = np.random.default_rng(0), None, 0
    for _ in range(20):
        models = [{"w": w} for w in rng.normal(0.5, 1, (20, 30))]
        outcome = aggregate("thorn", {"w": np.zeros(30)}, models, state=state)
        state, left_out = outcome.state, left_out + len(rejected(outcome))
    assert left_out <= 0.02 * 400


@pytest.mark.parametrize(
    ("defense", "clients"), [("thorn", 16), ("thorn(momentum=0.5)", 5), ("fedavg(momentum=0.5)", 5)]
)
def test_momentum_by_hand(defense, clients):
    state, steps = None, []
    for _ in range(3):
        outcome = step([np.ones(SIZE)] * clients, defense=defense, state=state)
        state = outcome.state
        steps.append(outcome.model["w"][0])
    assert steps == pytest.approx([1, 1.5, 1.75])
    with pytest.raises(InputError, match="from a model of 3,000 parameters"):
        aggregate(defense, {"w": np.ones(2)}, [{"w": np.ones(2)}] * clients, state=state)


def test_the_strategy_takes_the_options_and_fedavgs_arguments():
    strategy, base = Thorn(limit=3, momentum=0, fraction_evaluate=0), network()
    one_round(strategy, base, [content(model) for model in trained(base, 6)])
    assert strategy.fraction_evaluate == 0
    assert "limit of 3" in strategy.reports[0].clients[0].reason
    with pytest.raises(InputError, match="momentum=1"):
        Thorn(momentum=1)
