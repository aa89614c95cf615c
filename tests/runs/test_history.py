"""The history of clients' updates, and the series of checkpoints."""

import shutil

import numpy as np
import pytest
from flwr.serverapp.strategy import DifferentialPrivacyServerSideFixedClipping as Private
from flwr.serverapp.strategy import FedAvg

from fedthorn import Defended
from fedthorn.runs import checkpoints
from fedthorn.runs.checkpoints import Checkpoint, Checkpoints, kept_rounds
from fedthorn.runs.history import History, Span, narrowed
from fedthorn.strategies.numerics.count_sketch import count_sketch
from tests.runs.own_app import STRATEGIES, train


def stored(out):
    return {file.name: file.read_bytes() for file in (out / "private/history").glob("rounds-*")}


def size(history):
    return sum(file.stat().st_size for file in history.path.iterdir())


def test_the_series_thins_out_and_never_wants_a_round_back():
    before = set()
    for done in range(1, 3000):
        kept = kept_rounds(done)
        assert {done, done - 1} - {0} <= kept <= before | {done}
        assert len(kept) <= 20
        assert max(np.diff([0, *sorted(kept)])) <= max(1, done / 4)
        before = kept


def test_a_large_model_keeps_fewer_checkpoints(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "OLDER_BYTES", 100_000)
    series = Checkpoints(tmp_path / "public", tmp_path / "private")
    for number in range(1, 20):
        series.save(Checkpoint(number, {"model": {"w": np.zeros(10_000, "f4")}}))
    assert series.rounds() == [8, 16, 18, 19]
    assert len(list(series.private.iterdir())) == 4


def test_sketches_keep_inner_products_of_vectors_larger_than_themselves():
    one, noise = np.random.default_rng(0).normal(1, 1, (2, 500_000)).astype("f4")
    sketches = np.stack([count_sketch(np.split(v, [7, 200_000]), len(v), 3) for v in (one, noise)])
    for width in (1 << 17, 1 << 13):
        small = narrowed(sketches, width)
        assert small[0] @ small[1] == pytest.approx(one @ noise, rel=0.1)


def test_a_long_run_stays_in_its_budget_and_still_adds_up(tmp_path):
    history, rng = History(tmp_path), np.random.default_rng(0)
    total = np.zeros((5, 8192), "f4")
    for number in range(1, 41):
        rows = np.sort(rng.choice(5, 3, replace=False))
        sums = rng.normal(size=(3, 8192)).astype("f4")
        total[rows] += sums
        turn = Span(number, number, list(map(str, rows)), sums, np.ones(3, int), ["w"], 1)
        history.add(turn, 100_000)
        assert size(history) <= 100_000
    spans = history.spans(40)
    assert [span.last for span in spans] == [8, 16, 24, 32, 36, 38, 39, 40]
    assert sum(span.turns.sum() for span in spans) == 120
    own = sum(span.sums[span.clients.index("2")] for span in spans if "2" in span.clients)
    assert np.corrcoef(own, narrowed(total[2], len(own)))[0, 1] > 0.99


def test_ever_new_clients_push_out_the_oldest_rounds(tmp_path):
    history = History(tmp_path)
    for number in range(1, 12):
        names = [f"{number}-{client}" for client in range(4)]
        sums = np.ones((4, 2048), "f4")
        history.add(Span(number, number, names, sums, np.ones(4, int), ["w"], 1), 20_000)
        assert size(history) <= 20_000
    assert history.spans(11)[-1].last == 11


def test_a_resumed_run_has_the_history_of_a_whole_one(tmp_path):
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    train(STRATEGIES["fedavg"](out=whole, seed=1), 11)
    train(STRATEGIES["fedavg"](out=parts, seed=1), 9)
    # As if it had been killed in a merge, with a later round already written.
    shutil.copy(whole / "private/history/rounds-1-2.safetensors", parts / "private/history")
    shutil.copy(whole / "private/history/rounds-11-11.safetensors", parts / "private/history")
    train(STRATEGIES["fedavg"](out=parts, seed=1, resume=True), 11)
    assert stored(parts) == stored(whole) != {}


def test_a_damaged_history_does_not_stop_a_run(tmp_path, caplog):
    train(STRATEGIES["fedavg"](out=tmp_path), 9)
    (tmp_path / "private/history/rounds-1-1.safetensors").write_bytes(b"")
    train(STRATEGIES["fedavg"](out=tmp_path, resume=True), 10)
    assert "rounds-1-1.safetensors is damaged" in caplog.text
    assert sum(s.turns.sum() for s in History.within(tmp_path / "private").spans(10)) == 9 * 8


@pytest.mark.parametrize(
    "strategy",
    [
        lambda out: Defended(Private(FedAvg(), 1.0, 1.0, 8), "fedavg", out=out),
        lambda out: Private(Defended(FedAvg(), "fedavg", out=out), 1.0, 1.0, 8),
        lambda out: Defended(FedAvg(), "fedavg", out=out, history_mb=0),
    ],
)
def test_no_history_is_kept_under_privacy_or_when_none_is_wanted(tmp_path, strategy):
    train(strategy(tmp_path), 2)
    assert (tmp_path / "checkpoints/round-2.safetensors").exists()
    assert not stored(tmp_path)
