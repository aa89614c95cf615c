"""Sites agree on a number's scale, and on a list of labels."""

import numpy as np
import pytest
from flwr.app import ConfigRecord

from fedthorn import load_model
from fedthorn.client_app.instructions import Instructions
from tests.deploy.support import Sites, run, statuses
from tests.inference.test_targets import NEW, stays
from tests.tasks.tables.support import saved

FRAMES = {name: stays(300, seed) for seed, name in enumerate("abcd")}
QUICK = {"dataset": "site-tables", "rounds": 1, "defense": "fedavg"}
DAYS = {"label-column": "days", "drop-columns": "complications"}


def sites(path, frames, settings):
    files = {name: saved(path / f"{name}.csv", frame) for name, frame in frames.items()}
    return {name: {"data": str(file), **settings} for name, file in files.items()}


def scale_told(grid):
    told = Instructions.read(grid.seen[-1][1].content).config.target_scale
    return [*map(float, told.split(","))]


@pytest.mark.parametrize("lie", [["1e90,1e90"], ["nan,1"], ["5"], ["1,-1"], ["1,2", "3"], []])
def test_no_one_site_moves_the_scale(tmp_path, lie):
    def tamper(site, message, reply):
        if site == "d" and "node" in reply.content:
            reply.content["node"] = ConfigRecord({"labels": lie})
        return reply

    grid = Sites(sites(tmp_path, FRAMES, DAYS), tamper)
    run(tmp_path, grid, target="number", local_epochs=1, **QUICK)
    assert scale_told(grid) == pytest.approx([NEW.days.mean(), NEW.days.std()], rel=0.15)


def test_a_site_in_hours_is_named_and_a_resumed_run_keeps_the_scale(tmp_path):
    hours = FRAMES | {"d": FRAMES["d"].assign(days=24 * FRAMES["d"].days)}
    notes = run(tmp_path, Sites(sites(tmp_path, hours, DAYS)), target="number", **QUICK).summary()
    assert notes["data_notes"] == [
        "Site d is far from the others, as if it measured in another unit, in the target."
    ]
    (again := tmp_path / "again").mkdir()
    run(again, first := Sites(sites(again, FRAMES, DAYS)), target="number", **QUICK)
    later = Sites(sites(again, FRAMES | {"a": stays(300, 9), "b": stays(300, 8)}, DAYS))
    folder = run(again, later, target="number", **QUICK | {"rounds": 3})
    assert scale_told(later) == scale_told(first)
    error = np.abs(load_model(folder.path).predict(NEW) - NEW.days).mean()
    assert folder.summary()["mae"] == pytest.approx(error, rel=0.25)
    assert folder.summary()["r2"] > 0.5


def test_a_site_that_names_another_target_says_so(tmp_path):
    grid = Sites(sites(tmp_path, FRAMES, DAYS | {"target": "number"}))
    with pytest.raises(RuntimeError, match=r"Site a .*this site has target=number"):
        run(tmp_path, grid, **QUICK)


def test_a_site_tells_no_word_of_one_person_and_may_have_none(tmp_path):
    frame = FRAMES["a"].assign(patient_id=np.arange(300) // 6)
    frame.loc[:5, "complications"] = "rabies"
    frames = {"a": frame, "b": FRAMES["b"].assign(complications="none")}
    own = sites(tmp_path, frames, {"label-column": "complications", "drop-columns": "days"})
    folder = run(tmp_path, Sites(own), target="labels", **QUICK)
    assert folder.summary()["classes"] == ["bleeding", "infection", "pneumonia"]
    assert statuses(folder) == [{"a": "aggregated", "b": "aggregated"}]


def test_sites_write_labels_in_their_own_ways_and_add_to_the_servers(tmp_path):
    def with_columns(frame):
        return frame.join(frame.complications.str.get_dummies()).drop(columns="complications")

    frames = FRAMES | {"a": with_columns(FRAMES["a"]), "b": FRAMES["b"].replace("none", "Fall")}
    frames["c"] = frames["c"].assign(complications=frames["c"].complications.str.upper())
    frames["d"] = frames["d"].copy()
    frames["d"].loc[0, "complications"] = "rabies"
    own = sites(tmp_path, frames, {"label-column": "complications", "drop-columns": "days"})
    own["a"] |= {"label-column": "infection,bleeding", "drop-columns": "days,none,pneumonia"}
    server = {"dataset": saved(tmp_path / "test.csv", stays(1000, 5)), "drop_columns": "days"}
    settings = QUICK | server | {"label_column": "complications", "target": "labels", "rounds": 2}
    folder = run(tmp_path, Sites(own), **settings)
    summary = folder.summary()
    assert summary["classes"] == ["bleeding", "infection", "pneumonia", "fall"]
    assert summary["data_notes"][-1] == "Only site b has the labels: fall."
    assert set(statuses(folder)[-1].values()) == {"aggregated"}
    assert min(summary["average_precisions"][:3]) > 0.35
    assert summary["average_precisions"][3] is None
