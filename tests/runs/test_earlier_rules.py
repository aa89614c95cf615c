"""A run of format 2 keeps the rule that it began with, and its unused rounds accuse nobody."""

import numpy as np
import pytest

from fedthorn import aggregate
from fedthorn.runs.migrations import as_meant_in
from tests.reporting.support import made_up
from tests.support import config, fedthorn


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("flare", "flare(temperature=none)"),
        ("cap+flare(clip=2)+forget", "cap+flare(clip=2, temperature=none)+forget"),
        ("flare(temperature=2)", "flare(temperature=2)"),
        ("my:flare", "my:flare"),
        ("flare:Mine", "flare:Mine"),
    ],
)
def test_flare_keeps_its_shares_of_the_votes(written, meant):
    settings = {"defense": written, "on-alarm": written}
    assert as_meant_in(2, settings).items() >= {"defense": meant, "on-alarm": meant}.items()
    assert as_meant_in(3, settings).items() >= settings.items()


def test_a_round_that_was_not_used_counts_against_nobody(tmp_path):
    turns = [
        {"client": "0", "status": "rejected", "reason": "not used: too few replied"},
        {"client": "1", "status": "unused", "reason": "the round was not used: too few replied"},
        {"client": "2", "status": "no-reply", "reason": "no reply before the round ended"},
    ]
    run = made_up(tmp_path, config(), [{"updated": False, "clients": turns}])
    assert [turn["status"] for turn in run.records()[0]["clients"]][:2] == ["unused"] * 2
    fedthorn("report", tmp_path)
    page = (tmp_path / "report.html").read_text()
    assert (page.count('<td class="unused"'), page.count("<th>0 of 1</th>")) == (2, 2)
    assert run.damage() == []


def test_options_that_are_gone_are_dropped_from_a_stored_run():
    written = "cap+thorn(mu=1, limit=3, tidy=0)+momentum(beta=0.4, if-slowed=true)"
    assert (
        as_meant_in(3, {"defense": written})["defense"] == "cap+thorn(limit=3)+momentum(beta=0.4)"
    )


def test_a_large_site_that_an_earlier_release_believed_keeps_its_count():
    state = {"@format": np.array(3), "defense/stages/Cap-1/first_claims/0": np.array(80.0)}
    models, counts = [{"w": np.full(1, 1 + at / 9)} for at in range(3)], [80, 10, 10]
    outcome = aggregate("thorn", {"w": np.zeros(1)}, models, counts, state=state)
    assert outcome.verdicts[0].weight == pytest.approx(0.8)
