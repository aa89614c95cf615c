"""What deployed sites tell of the finished model, and of training alone."""

from flwr.app import Error, Message, MetricRecord, RecordDict

from fedthorn.client_app.instructions import BASELINE, OWN_FIGURES
from fedthorn.reporting.site_figures import site_lines
from tests.deploy.support import Sites, run
from tests.server_app.test_site_figures import SETTINGS, site_rows
from tests.support import model_bytes


def sites_with(tmp_path, **counts):
    for seed, (name, count) in enumerate(counts.items()):
        rows = site_rows(name, count, seed, flipped=name == "contrary").drop(columns="site")
        rows.to_csv(tmp_path / f"{name}.csv", index=False)
    return {name: {"data": str(tmp_path / f"{name}.csv")} for name in counts}


def test_sites_that_fail_or_lie_cost_only_their_own_figures_and_no_model_leaves(tmp_path):
    sites = sites_with(tmp_path, a=300, contrary=150, tiny=12, liar=200, broken=200, gone=200)

    def tamper(site, message, reply):
        kind = message.metadata.message_type
        if kind == "evaluate" and message.content["config"]["server-round"] == 4:
            grid.offline.add("gone")
        if site == "liar" and kind in (OWN_FIGURES, BASELINE):
            claim = MetricRecord({"examples": 40, "accuracy": 7.0, "auc": float("nan")})
            return Message(RecordDict({"metrics": claim}), reply_to=message)
        is_broken = site == "broken" and kind == BASELINE
        return Message(Error(1, "out of memory"), reply_to=message) if is_broken else reply

    settings = SETTINGS | {"dataset": "site-tables", "site_baselines": True}
    folder = run(tmp_path, grid := Sites(sites, tamper), **settings)
    summary, model = folder.summary(), model_bytes(folder)
    told = summary["sites"]
    assert summary["status"] == "completed"
    assert (told["a"]["examples"], told["contrary"]["gain"]["verdict"]) == (60, "better-alone")
    assert [site for site in sites if "missing" in told[site]] == ["tiny", "liar", "gone"]
    assert told["broken"]["accuracy"] > 0.8
    assert "out of memory" in told["broken"]["no_baseline"]
    assert "its own claim" in site_lines(summary)[-1]
    replies = [reply for _, m, reply in grid.seen if m.metadata.message_type == BASELINE]
    assert len(replies) == 5
    for reply in replies:
        assert list(reply.content) == ["metrics"]
        assert all(isinstance(value, int | float) for value in reply.content["metrics"].values())

    assert not folder.is_complete(folder.config())  # so --resume asks again
    again = run(tmp_path, Sites(sites), **settings).summary()["sites"]
    assert (again["a"], model_bytes(folder)) == (told["a"], model)
    assert [site for site in sites if "gain" not in again[site]] == ["tiny"]
    assert folder.is_complete(folder.config())


def test_rows_that_were_trained_on_are_never_held_out_later(tmp_path):
    sites = sites_with(tmp_path, a=100, b=100, server=100)
    settings = SETTINGS | {"dataset": sites.pop("server")["data"], "rounds": 1}
    for baselines in (False, True):
        summary = run(tmp_path, Sites(sites), **settings, site_baselines=baselines).summary()
        assert [entry.keys() for entry in summary["sites"].values()] == [{"missing"}] * 2
        assert "begins with site-baselines=true" in site_lines(summary)[-1]
    folder = run(tmp_path / "new", grid := Sites(sites), **settings, site_baselines=True)
    trained = [r.content["metrics"] for _, m, r in grid.seen if m.metadata.message_type == "train"]
    assert [metrics["num-examples"] for metrics in trained] == [80, 80]
    assert [entry["examples"] for entry in folder.summary()["sites"].values()] == [20, 20]
