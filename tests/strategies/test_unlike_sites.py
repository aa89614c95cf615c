"""Few and unlike sites, with real training: a small NumPy network on digits."""

from functools import cache

import numpy as np
import pytest
from flwr.serverapp.strategy import FedAvg
from scipy.special import softmax
from sklearn.datasets import load_digits

from fedthorn import AnomalyGate, InputError, Thorn, aggregate
from fedthorn.strategies.core.validation import Submission, receive
from fedthorn.strategies.exemptions import ClassHistory, find_sole_holders
from tests.support import content, one_round

IMAGES, LABELS = load_digits(return_X_y=True)
ORDER = np.random.default_rng(4).permutation(len(LABELS))
(TEST_X, X), (TEST_Y, Y) = np.split(IMAGES[ORDER] / 16, [400]), np.split(LABELS[ORDER], [400])


def washed(images):
    return 0.6 * images + 0.25


def stamped(images):
    return np.where(np.isin(np.arange(64), [0, 1, 8, 9]), 1, images)


def sites_of(case, count):
    rows = np.arange(len(Y))
    parts = np.array_split(rows, count)
    if case == "sole":
        parts = np.array_split(rows[Y != 3], count)
        parts[0] = np.concatenate([parts[0], rows[Y == 3]])
    if case == "large":
        parts = [rows[:1257], *np.array_split(rows[1257:], count - 1)]
    sites = [(X[part], Y[part]) for part in parts]
    if case == "shifted":
        sites[0] = (washed(sites[0][0]), sites[0][1])
    if case == "backdoor":
        x, y = sites[0]
        chosen = np.isin(y, [0, 1, 2]) & (np.arange(len(y)) % 2 == 0)
        sites[0] = (np.where(chosen[:, None], stamped(x), x), np.where(chosen, 5, y))
    return sites


def first_model():
    rng = np.random.default_rng(0)
    shapes = {"w1": (64, 32), "b1": (32,), "w2": (32, 10), "b2": (10,)}
    return {name: rng.normal(0, 0.15 * (len(s) - 1), s) for name, s in shapes.items()}


def forward(model, x):
    hidden = np.maximum(x @ model["w1"] + model["b1"], 0)
    return hidden, hidden @ model["w2"] + model["b2"]


def local_training(model, x, y, rng):
    model = {name: array.copy() for name, array in model.items()}
    for rows in np.array_split(rng.permutation(len(y)), -(-len(y) // 16)):
        hidden, logits = forward(model, x[rows])
        error = 0.1 * (softmax(logits, axis=1) - np.eye(10)[y[rows]]) / len(rows)
        inner = error @ model["w2"].T * (hidden > 0)
        steps = x[rows].T @ inner, inner.sum(0), hidden.T @ error, error.sum(0)
        for array, step in zip(model.values(), steps, strict=True):
            array -= step
    return model


def federate(strategy, sites, rounds=25, forge=lambda number, base, model, count: (model, count)):
    """Node 100 is the first site, and sends what `forge` makes of its model and count."""
    model, rng = first_model(), np.random.default_rng(0)
    for number in range(1, rounds + 1):
        sent = [(local_training(model, x, y, rng), len(y)) for x, y in sites]
        sent[0] = forge(number, model, *sent[0])
        model, _ = one_round(strategy, model, [content(*reply) for reply in sent], number)
    return model


def predicted(model, x):
    return forward(model, x)[1].argmax(axis=1)


def figures(model):
    correct = predicted(model, TEST_X) == TEST_Y
    recalls = np.array([correct[label == TEST_Y].mean() for label in range(10)])
    return correct.mean(), recalls, (predicted(model, washed(TEST_X)) == TEST_Y).mean()


@cache
def undefended(case, count):
    return federate(FedAvg(), sites_of(case, count))


def turns_out(strategy, client=None):
    verdicts = (verdict for report in strategy.reports for verdict in report.excluded)
    return sum(client in (None, verdict.client) for verdict in verdicts)


@pytest.mark.parametrize("make", [Thorn, lambda: AnomalyGate(FedAvg())], ids=["thorn", "gate"])
@pytest.mark.parametrize("count", [3, 8])
@pytest.mark.parametrize("case", ["sole", "large", "shifted"])
def test_an_honest_odd_site_loses_nothing(case, count, make):
    strategy = make()
    accuracy, recalls, at_odd_site = figures(federate(strategy, sites_of(case, count)))
    expected = figures(undefended(case, count))
    assert accuracy > expected[0] - 0.015
    assert (recalls > expected[1] - 0.1).all()
    assert case != "shifted" or at_odd_site > expected[2] - 0.03
    assert turns_out(strategy) <= max(2, 0.02 * 25 * count)


@pytest.mark.parametrize("count", [3, 4, 8])
def test_a_plain_backdoor_among_few_sites_is_named_and_kept_out(count):
    def success(model):
        return (predicted(model, stamped(TEST_X[TEST_Y < 3])) == 5).mean()

    strategy = Thorn()
    assert success(federate(strategy, sites_of("backdoor", count), rounds=40)) < 0.05
    assert success(federate(FedAvg(), sites_of("backdoor", count), rounds=40)) > 0.2
    assert turns_out(strategy, "100") > 30
    (note,) = [n for report in strategy.reports for n in report.notes if "left out" in n]
    share = len(sites_of("backdoor", count)[0][1]) / len(Y)
    assert f"100 has been left out for 3 turns in a row, which costs the model {share:.0%}" in note


def test_a_site_that_flips_all_its_labels_stays_out():
    (x, y), *others = sites_of("iid", 5)
    federate(strategy := Thorn(), [(x, 9 - y), *others], rounds=15)
    assert turns_out(strategy) == turns_out(strategy, "100") > 10


def test_the_gate_does_not_excuse_a_sole_holder_whatever_it_sends():
    def forge(number, base, model, count):
        return scaled(base, model, 1000 if number > 3 else 1), count

    gate = AnomalyGate(FedAvg())
    model = federate(gate, sites_of("sole", 5), 6, forge)
    assert turns_out(gate, "100") == 3
    assert max(abs(array).max() for array in model.values()) < 2


def test_a_vouched_site_is_never_left_out():
    for strategy in (Thorn(vouch=["100"]), AnomalyGate(FedAvg(), vouch=100)):
        federate(
            strategy,
            sites_of("iid", 5),
            3,
            lambda _, base, model, count: (scaled(base, model, -1), count),
        )
        assert turns_out(strategy, "100") == 0
        assert "the operator vouches for it" in strategy.reports[-1].clients[0].reason


def scaled(base, model, factor):
    return {name: base[name] + factor * (model[name] - base[name]) for name in base}


def noise(base, model, factor):
    rng = np.random.default_rng(1)
    size = factor * np.mean([(model[name] - base[name]).std() for name in base])
    return {name: array + rng.normal(0, size, array.shape) for name, array in base.items()}


@pytest.mark.parametrize("count", [3, 8])
@pytest.mark.parametrize(
    ("forge", "turns_believed"),
    [
        (lambda number, base, model, count: (model, 50 * count), 0),
        (lambda number, base, model, count: (scaled(base, model, 30), 1e9), 3),
        (lambda number, base, model, count: (scaled(base, model, 1e4), 50 * count), 3),
        (lambda number, base, model, count: (scaled(base, model, -30), 50 * count), 0),
        (lambda number, base, model, count: (noise(base, model, 30), 50 * count), 0),
        (
            lambda number, base, model, count: (
                (scaled(base, model, 30), 50 * count) if number > 4 else (model, count)
            ),
            3,
        ),
    ],
    ids=["short", "absurd", "too long", "reversed", "noise", "sudden"],
)
def test_a_claim_that_the_update_does_not_bear_out_is_capped(forge, turns_believed, count):
    strategy = Thorn()
    accuracy, _, _ = figures(federate(strategy, sites_of("iid", count), forge=forge))
    weights = [[client.weight for client in report.clients] for report in strategy.reports]
    assert sum(own > 3.1 * max(others) for own, *others in weights) <= turns_believed
    assert accuracy > figures(undefended("iid", count))[0] - 0.05


@pytest.mark.parametrize("count", [3, 4, 8])
@pytest.mark.parametrize(("factor", "claim"), [(2.5, 50), (6, 50), (30, 50), (6, 3)])
def test_a_scaled_update_passes_for_a_large_site_only_until_it_overshoots(count, factor, claim):
    def forge(number, base, model, size):
        return scaled(base, model, factor), claim * size

    accuracy, _, _ = figures(federate(Thorn(), sites_of("iid", count), 40, forge))
    assert accuracy > figures(undefended("iid", count))[0] - 0.03


def test_a_large_site_is_believed_though_momentum_makes_its_steps_longer():
    """With 80 times the data of peers that take one step, an honest update is 200 times theirs."""
    base, rng = first_model(), np.random.default_rng(0)
    models = [local_training(base, x[:16], y[:16], rng) for x, y in sites_of("iid", 10)]
    mean = {name: np.mean([model[name] for model in models], axis=0) for name in base}
    lengths = [
        np.hypot.reduce([np.linalg.norm(m[k] - base[k]) for k in base]) for m in (mean, *models)
    ]
    models[0] = scaled(base, mean, 200 * np.median(lengths[1:]) / lengths[0])
    state, counts = None, []
    for _ in range(4):
        outcome = aggregate("cap(earned=true)+fedavg", base, models, [4320, *[54] * 9], state=state)
        (large, small, *_), state = outcome.verdicts, outcome.state
        counts.append(large.weight / small.weight)
    assert counts == pytest.approx([9, 27, 80, 80])


def test_a_large_claim_cannot_be_saved_up_for_one_leap():
    def forge(number, base, model, size):
        return scaled(base, model, 30 if number > 20 else 1), 50 * size

    accuracy, _, _ = figures(federate(Thorn(), sites_of("iid", 8), 40, forge))
    assert accuracy > figures(undefended("iid", 8))[0] - 0.03


def test_a_site_that_nobody_can_outvote_is_told_once_until_it_is_vouched_for():
    strategy, trusting = Thorn(), Thorn(vouch="100")
    for one in (strategy, trusting):
        federate(one, sites_of("large", 5), 3)
    assert [report.protected for report in strategy.reports] == [False] * 3
    assert [len(report.notes) for report in strategy.reports] == [1, 0, 0]
    assert "of the weight, so nobody can outvote it" in strategy.reports[0].notes[0]
    assert all(report.protected and not report.notes for report in trusting.reports)


def test_a_stated_size_replaces_the_claim():
    base, models = {"w": np.zeros(1)}, [{"w": np.ones(1) * value} for value in (1, 0, 0)]
    for claim, stated, expected in [(10, 180, 0.9), (1e6, 5, 0.2)]:
        outcome = aggregate("cap+fedavg", base, models, [claim, 10, 10], sizes={0: stated})
        assert outcome.model["w"] == pytest.approx(expected)
        assert f"replaced by the stated {stated}" in outcome.verdicts[0].reason
    with pytest.raises(InputError, match="size of 'lab' must be a positive number"):
        Thorn(sizes={"lab": -3})


def test_either_way_of_storing_weights_gives_the_same_verdicts():
    def transposed(model):
        return {name: array.T for name, array in model.items()}

    base, rng, sites = first_model(), np.random.default_rng(0), sites_of("backdoor", 4)
    models = [local_training(base, x, y, rng) for x, y in sites]
    keras, torch = (
        aggregate("thorn", turn(base), list(map(turn, models))) for turn in (dict, transposed)
    )
    assert keras.verdicts[0].score > 2
    assert [v.score for v in keras.verdicts] == pytest.approx(
        [v.score for v in torch.verdicts], 1e-4
    )


def test_a_sole_holder_is_excused_all_but_working_against_the_others():
    strategy, reversing = Thorn(limit=0.5), Thorn(limit=0.5)
    federate(strategy, sites_of("sole", 8), 3)
    assert (
        "it differs, but it holds all or most of a class" in strategy.reports[-1].clients[0].reason
    )
    assert not strategy.reports[-1].protected
    federate(reversing, sites_of("sole", 8), 3, lambda _, b, m, count: (scaled(b, m, -1), count))
    assert turns_out(reversing, "100") == 3


def holders_after(turns, rows, biases):
    """Each site's update to the first class's row and bias. The other class rises everywhere."""
    base = {"w": np.zeros((2, len(rows[0]))), "b": np.zeros(2)}
    sent = [
        Submission(str(at), {"w": np.array([row, np.ones(len(row))]), "b": np.r_[bias, 1.0]}, 1)
        for at, (row, bias) in enumerate(zip(rows, biases, strict=True))
    ]
    updates, history = receive(base, None, sent).updates, ClassHistory()
    for _ in range(turns):
        found, history = find_sole_holders(updates, history)
    return np.flatnonzero(found).tolist()


def test_the_peers_rows_or_biases_show_who_alone_holds_a_class():
    def by_rows(holders, inputs=12, stray=0.0):
        rows = [np.ones(inputs)] * holders + [np.r_[stray, -np.ones(inputs - 1)]] * (7 - holders)
        return holders_after(1, rows, [1] * 7)

    assert [by_rows(1), by_rows(2), by_rows(3), by_rows(1, inputs=11)] == [[0], [0, 1], [], []]
    assert [by_rows(1, stray=0.2), by_rows(1, stray=0.4)] == [[0], []]
    rows, biases = [np.ones(12)] * 5, [1, -1, -1, -1, -1]
    assert [holders_after(5, rows, biases), holders_after(6, rows, biases)] == [[], [0]]


@pytest.mark.parametrize(("cosine", "believed"), [(-0.2, True), (-0.3, False)])
def test_a_large_site_overshoots_if_its_peers_push_back_against_it(cosine, believed):
    def weight_after(peers, own, state):
        models = [{"w": np.array(own)}, *({"w": np.array(peers) * at} for at in (0.9, 1, 1.1))]
        outcome = aggregate(
            "cap(earned=true)+fedavg", {"w": np.zeros(2)}, models, [9, 1, 1, 1], state=state
        )
        return outcome.verdicts[0].weight, outcome.state

    _, state = weight_after([1.0, 0], [3.0, 0], None)
    weight, _ = weight_after(3 * np.array([cosine, (1 - cosine**2) ** 0.5]), [9.0, 0], state)
    assert weight == pytest.approx(0.75 if believed else 0.25, abs=0.02)
