"""thorn's formulas, on made-up updates. test_unlike_sites.py has real training."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cosine

from fedthorn import InputError, Thorn, aggregate
from fedthorn.strategies.core.validation import Submission, receive
from fedthorn.strategies.defenses.thorn.samples import draw_samples
from fedthorn.strategies.defenses.thorn.signs import SIGNS
from tests.support import content, network, one_round, trained

SHAPES = {"first": (24, 30), "second": (20, 24), "output": (5, 20)}
BASE = {
    f"{name}.{part}": np.zeros(shape[:axes])
    for name, shape in SHAPES.items()
    for part, axes in (("weight", 2), ("bias", 1))
}


def honest(seed, clients=10):
    """Each update is a sum of (error x input), over examples of its own and some that all have."""

    def update(rng):
        arrays = {}
        for name, shape in SHAPES.items():
            errors, inputs = (rng.normal(size=(40, side)) for side in shape)
            arrays |= {f"{name}.weight": errors.T @ inputs, f"{name}.bias": errors.sum(axis=0)}
        return arrays

    rng, common = np.random.default_rng([1, seed]), update(np.random.default_rng(0))
    return [plus(update(rng), common) for _ in range(clients)]


def plus(update, other, times=1):
    return {name: array + times * other.get(name, 0) for name, array in update.items()}


def times(update, factor):
    return {name: factor * array for name, array in update.items()}


def lone(updates):
    rng = np.random.default_rng(2)
    push = {f"{n}.weight": np.outer(*map(rng.normal, (0, 0), (1, 1), s)) for n, s in SHAPES.items()}
    return [plus(updates[0], push, 20), *updates[1:]]


def spiky(updates):
    push = {f"{n}.weight": np.ones((s[0], 1)) * (np.arange(s[1]) == 3) for n, s in SHAPES.items()}
    return [plus(updates[0], push, 60), *updates[1:]]


def allied(updates):
    push = {"second.weight": np.random.default_rng(2).normal(size=SHAPES["second"])}
    return [plus(updates[0], push, 12), plus(updates[1], push, 12), *updates[2:]]


def contrary(updates):
    return [times(updates[0], -1), *updates[1:]]


def step(updates, counts=None, defense="thorn", **options):
    return aggregate(defense, BASE, updates, counts, **options)


def rejected(outcome):
    return [verdict.client for verdict in outcome.verdicts if verdict.status == "rejected"]


def flat(update):
    return np.concatenate([array.ravel() for array in update.values()])


def signs_by_hand(updates, sizes, was_out):
    """The formulas of docs/reference/defenses.md, a client at a time."""
    n, spikes, lones, contraries = len(updates), [], [], []

    def inverse(energies):
        side = len(energies[0])
        return np.linalg.inv(np.mean(energies, axis=0) + 0.1 / side * np.eye(side))

    def ranked(matrices):
        rows = [matrix.ravel() for matrix in matrices]
        return np.array([sorted(1 - cosine(a, b) for b in rows if b is not a) for a in rows])

    def leads(matrices):
        cosines = ranked(matrices)
        uneven = n * np.median(cosines[:, 1:] - cosines[:, :-1]) / 0.1
        return [(max(own) - np.median(own)) / (1 + uneven**2) ** 0.5 for own in cosines]

    def relative(norms):
        lengths = norms / np.maximum(sizes, sizes**0.5)
        lengths /= np.median(lengths)
        for row in np.flatnonzero(lengths > 1):
            if sizes[row] > 3 or was_out[row]:
                lengths[row] = 1 if sizes[row] > 3 else max(1, lengths[row] / 3)
        return lengths

    for name in ("first", "second"):
        pairs = [(update[f"{name}.weight"], update[f"{name}.bias"]) for update in updates]
        layers = [w - np.outer(b, b) @ w / (b @ b) for w, b in pairs]
        lengths = relative(np.linalg.norm(layers, axis=(1, 2)))
        units = [w / np.linalg.norm(w) for w in layers]
        shares = np.array([len(a.T) * (a**2).sum(axis=0) for a in units])
        spikes.append(np.log(lengths * (shares / (np.median(shares, 0) + 0.1)).max(axis=1)) / 2)
        by_input, own = inverse([a.T @ a for a in units]), []
        for a, length in zip(units, lengths, strict=True):
            v = np.linalg.matrix_power(by_input @ a.T @ a, 6).sum(axis=1)
            along = [np.sum((b @ v) ** 2) / (v @ v) + 0.1 / len(v) for b in (a, *units)]
            own.append(np.log(length * along[0] / np.median(along[1:])) / 2)
        lones.append(own)
        contraries.append(ranked(units)[:, -(n // 2) :].mean(axis=1))
    left, right = map(np.linalg.cholesky, (inverse([a @ a.T for a in units]), by_input))
    allies = leads([np.sign(a - np.mean(units, axis=0)) for a in units])
    twins = leads([left.T @ a @ right for a in units])
    against = np.maximum(0, -np.mean(contraries, axis=0))
    whole = relative(np.linalg.norm(list(map(flat, updates)), axis=1))
    long = np.maximum(0, np.log(whole / 3))
    signs = np.array([np.mean(spikes, 0), np.mean(lones, 0), allies, twins, against, long])
    return signs, lengths


def thorn_by_hand(rounds, counts):
    n, sizes, points, last = len(counts), counts / np.median(counts), 0, 0
    few, weights, turns = (1 + (np.array([[4, 4, 4, 8, 4, 4]]).T / n) ** 4) ** 0.5, counts, []
    for updates in rounds:
        signs, shortness = signs_by_hand(updates, sizes, weights == 0)
        turns.insert(0, signs - np.median(signs, axis=1, keepdims=True))
        signs = np.average(turns, axis=0, weights=0.5 ** np.arange(len(turns)))
        median = np.median(signs, axis=1, keepdims=True)
        low = np.median(np.sort(signs)[:, : (n + 1) // 2], axis=1, keepdims=True)
        units = few * np.array([[0.3], [0.3], [0.04], [0.04], [0.04], [0.3]])
        widened = np.sqrt(units**2 + (2 * (median - low)) ** 2)
        discount = np.minimum(1, np.minimum(sizes, 3 / sizes)) ** 0.5 * np.minimum(1, shortness)
        now = np.clip((signs - median) / widened, 0, 6) * discount
        points = np.maximum(now, 0.85 * points)
        scores = np.linalg.norm(points, axis=0)
        weights = counts * np.clip(2 - scores / max(1, sorted(scores)[n // 3]), 0, 1)
        rows = np.array(list(map(flat, updates)))
        norms = np.linalg.norm(rows, axis=1)
        bounds = (
            1.5 * np.median(norms[weights > 0]) * np.max([np.ones(n), sizes**0.5, sizes / 3], 0)
        )
        clipped = rows * np.minimum(1, bounds / norms)[:, None]
        last = np.average(clipped, axis=0, weights=weights) + 0.3 * last
        yield last, scores


@pytest.mark.parametrize(("seed", "clients"), [(0, 5), (1, 8), (2, 15), (3, 16), (4, 21)])
def test_matches_the_formulas(seed, clients):
    changes = [lone, allied, spiky, contrary, lambda ones: [times(ones[0], 1e9), *ones[1:]]]
    rounds = [change(honest(seed + at, clients)) for at, change in enumerate(changes)]
    rounds[2][-1], rounds[3][-2] = times(rounds[2][-1], 9), times(rounds[3][-2], 5)
    counts, state = np.random.default_rng(seed).uniform(50, 100, clients), None
    counts[-1] = 1200
    for updates, (delta, scores) in zip(rounds, thorn_by_hand(rounds, counts), strict=True):
        outcome = step(updates, state=state, sizes=dict(enumerate(counts)))
        np.testing.assert_allclose([v.score for v in outcome.verdicts], scores, atol=1e-3)
        np.testing.assert_allclose(flat(outcome.model), delta, atol=1e-2)
        state = outcome.state


@pytest.mark.parametrize("clients", [8, 10, 25])
@pytest.mark.parametrize(
    ("sign", "change", "attackers"),
    [
        ("spiky", spiky, ["0"]),
        ("lone", lone, ["0"]),
        ("allied", allied, ["0", "1"]),
        ("twin", allied, ["0", "1"]),
        ("contrary", contrary, ["0"]),
        ("long", lambda ones: [times(ones[0], 8), *ones[1:]], ["0"]),
    ],
)
def test_each_sign_alone_leaves_out_its_kind_of_attacker_and_says_why(
    sign, change, attackers, clients
):
    def with_only(kept):
        off = ", ".join(f"{name}=0" for name in SIGNS if name != kept)
        return step(change(honest(1, clients)), defense=f"thorn({off})")

    outcome = with_only(sign)
    assert rejected(outcome) == attackers
    assert SIGNS[sign].finding in outcome.verdicts[0].reason
    assert not any(verdict.score for verdict in with_only(None).verdicts)


def test_a_sign_counts_for_less_among_few_sites():
    def rejected_among(clients):
        first, *others = honest(1, clients)
        return rejected(step([times(first, 4), *others]))

    assert (rejected_among(3), rejected_among(12)) == ([], ["0"])


@pytest.mark.parametrize(("length", "turns_out"), [(6, 0), (30, 5)])
def test_only_a_very_long_update_keeps_a_site_out_for_good(length, turns_out):
    """A model that never learns a site's data makes that site's updates longer."""
    state, is_out = None, []
    for seed in range(15):
        updates = honest(seed, 5)
        if not seed or is_out[-1]:
            updates[0] = times(updates[0], length if seed else 30)
        outcome = step(updates, state=state)
        state = outcome.state
        is_out.append("0" in rejected(outcome))
    assert is_out[0]
    assert sum(is_out[-5:]) == turns_out


@pytest.mark.parametrize(("length", "is_out"), [(0.2, False), (6, True)])
def test_a_site_with_something_left_to_teach_stays_in_once_the_others_have_converged(
    length, is_out
):
    updates = [times(update, 0.01) for update in honest(1, 5)]
    updates[0] = times(updates[0], 100 * length)
    assert "0" in rejected(step(updates))
    assert ("0" in rejected(step(updates, state=step(honest(0, 5)).state))) == is_out


@pytest.mark.parametrize("clients", [3, 6, 15, 16, 25])
def test_honest_clients_keep_their_weight(clients):
    state, weights = None, []
    for seed in range(10):
        outcome = step(honest(seed, clients), state=state)
        state = outcome.state
        weights += [verdict.weight * clients for verdict in outcome.verdicts]
    assert np.mean(np.array(weights) == 0) <= 0.02
    assert np.mean(np.array(weights) < 0.5) <= 0.05


def test_a_doubtful_client_loses_part_of_its_weight_and_is_told():
    updates = lone(honest(1))
    score = step(updates).verdicts[0].score
    doubtful, other, *_ = step(updates, defense=f"thorn(limit={score / 0.8})").verdicts
    assert doubtful.weight / other.weight == pytest.approx(0.4)
    assert doubtful.status == "accepted"
    assert "it keeps 40% of its weight" in doubtful.reason


def test_history_follows_the_name_and_a_client_that_mends_its_ways_returns():
    names = [f"site{at}" for at in range(10)]
    state, turns, notes = step(lone(honest(0)), ids=names).state, [], []
    for seed in range(1, 10):
        outcome = step(honest(seed), ids=names[::-1], state=state)
        state = outcome.state
        turns.append(rejected(outcome))
        notes.append(outcome.report.notes)
    assert (turns[:2], turns[-1]) == ([["site0"]] * 2, [])
    assert list(map(len, notes)) == [0, 1, *[0] * 7]
    assert "site0 has been left out for 3 turns in a row, which costs the model 10%" in notes[1][0]


@given(st.integers(3, 20), st.integers(0, 1000))
def test_over_a_third_always_count_in_full(clients, seed):
    verdicts = step(honest(seed, clients), defense="thorn(limit=0.001)").verdicts
    weights = np.array([verdict.weight for verdict in verdicts])
    assert np.isclose(weights, weights.max()).sum() > clients / 3


@pytest.mark.parametrize("attackers", [9, 11])
def test_known_attackers_stay_out_when_they_and_an_odd_site_are_most_of_a_round(attackers):
    def noisy(updates, count):
        rng = np.random.default_rng(count)
        noise = ({n: rng.normal(0, 1e4, a.shape) for n, a in BASE.items()} for _ in range(count))
        return [*noise, *updates[count:]]

    state = step(noisy(honest(0, 40), 17)).state
    ids = [*map(str, range(attackers)), *map(str, range(20 + attackers, 40))]
    updates = noisy(lone(honest(1, 20))[::-1], attackers)
    outcome = step(updates, ids=ids, state=state, defense="thorn(momentum=0)")
    assert set(rejected(outcome)) >= set(ids[:attackers])
    assert np.linalg.norm(flat(outcome.model)) < np.linalg.norm(flat(updates[-2]))


@given(st.integers(5, 12), st.sampled_from([0, 1e-30, 1e6, 1e36]))
def test_one_scaled_update_cannot_set_the_size_of_the_step(clients, scale):
    updates = honest(0, clients)
    usual = np.linalg.norm(flat(step(updates).model))
    updates[0] = times(updates[0], scale)
    assert 0.5 < np.linalg.norm(flat(step(updates).model)) / usual < 1.6


@pytest.mark.parametrize("clients", [3, 4])
def test_the_fewest_still_outvote_one_who_also_lies_about_its_count(clients):
    updates = honest(0, clients)
    updates[0] = times(updates[0], -100)
    outcome = step(updates, [1e9] + [1] * (clients - 1))
    assert rejected(outcome) == ["0"]
    np.testing.assert_allclose(flat(outcome.model), np.mean([*map(flat, updates[1:])], axis=0))


@pytest.mark.parametrize("size", [30, 10_000])
def test_a_model_of_one_vector_is_judged_too(size):
    rng, state, turns = np.random.default_rng(0), None, []
    for _ in range(10):
        models = [{"w": w} for w in rng.normal([[-2]] + [[2]] * 19, 1, (20, size))]
        outcome = aggregate("thorn", {"w": np.zeros(size)}, models, state=state)
        state, turns = outcome.state, turns + rejected(outcome)
    assert turns.count("0") == 10
    assert len(turns) <= 15


def test_each_round_reads_the_last_hidden_layer_and_other_parts_of_the_rest():
    shapes = [(3000, 16), *((side, 100) for side in (10, 11, 12, 13, 14, 100)), (2, 100)]
    base = {f"w{at}": np.zeros(shape) for at, shape in enumerate(shapes)}
    model = {name: np.random.default_rng(0).normal(size=a.shape) for name, a in base.items()}
    updates = receive(base, None, [Submission("0", model, 1)]).updates
    drawn = [draw_samples(updates, 1, np.random.default_rng(seed)) for seed in range(20)]
    sides = [[sample.units.shape[1:] for sample in samples] for samples in drawn]
    assert all(own[2:] == [(64, 64)] for own in sides)
    assert {rows for own in sides for rows, _ in own[:2]} == {10, 11, 12, 13, 14}
    assert not np.array_equal(drawn[0][2].units, drawn[1][2].units)


@pytest.mark.parametrize(
    "defense", ["thorn(momentum=0.5)", "fedavg(momentum=0.5)", "median+momentum"]
)
def test_momentum_by_hand(defense):
    state, steps = None, []
    for _ in range(3):
        outcome = aggregate(defense, {"w": np.zeros(30)}, [{"w": np.ones(30)}] * 5, state=state)
        state = outcome.state
        steps.append(outcome.model["w"][0])
    assert steps == pytest.approx([1, 1.5, 1.75])
    with pytest.raises(InputError, match="from a model of 30 parameters"):
        aggregate(defense, {"w": np.ones(2)}, [{"w": np.ones(2)}] * 5, state=state)


def test_the_strategy_takes_the_options_and_fedavgs_arguments():
    strategy, base = Thorn(limit=3, momentum=0, fraction_evaluate=0), network()
    one_round(strategy, base, [content(model) for model in trained(base, 6)])
    assert strategy.fraction_evaluate == 0
    assert "limit of 3" in strategy.reports[0].clients[0].reason
    with pytest.raises(InputError, match="momentum=1"):
        Thorn(momentum=1)


def test_a_quarter_of_a_wide_layers_inputs_are_searched_for_a_spike():
    base, rng = {"w": np.zeros((8, 1024)), "head": np.zeros((2, 8))}, np.random.default_rng(0)
    models = [{name: rng.normal(size=a.shape) for name, a in base.items()} for _ in range(5)]
    models[0]["w"][:, 7] = 100
    updates = receive(base, None, [Submission(str(n), m, 1) for n, m in enumerate(models)]).updates
    peaks = np.array([draw_samples(updates, 1, rng)[0].peaks[0] for _ in range(200)])
    assert 0.18 < np.mean(peaks > 100) < 0.32


def test_unlike_ranks_excuse_a_site_only_if_most_sites_pad_their_adapters():
    def excused(ranks):
        rng, names = np.random.default_rng(0), ("lora_A.weight", "lora_B.weight")
        base = dict(zip(names, (rng.normal(size=(8, 30)), np.zeros((40, 8))), strict=True))
        used = [np.arange(8)[:, None] < rank for rank in ranks]
        models = [{names[0]: base[names[0]] * u, names[1]: rng.normal(size=(40, 8))} for u in used]
        verdicts = aggregate("thorn(limit=1e-9, contrary=0)", base, models).verdicts
        return [verdict.score == 0 and "unlike ranks" in verdict.reason for verdict in verdicts]

    assert excused([2, 2, 2, 4, 8])[3:] == [True, True]
    assert not any(excused([2, 8, 8, 8, 8]))
