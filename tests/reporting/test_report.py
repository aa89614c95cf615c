import csv
import json
import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

from fedthorn import InputError
from fedthorn.launch.plan import combinations, make_plan
from fedthorn.reporting.comparison import Comparison, write_csv, write_index
from fedthorn.reporting.report import write_report
from fedthorn.reporting.scoring import detection, overall_score, summarise
from fedthorn.reporting.sentences import comparison_headline
from fedthorn.runs.folder import RunFolder
from tests.support import run_here

HOSTILE = '"><script>window.hacked=1</script><img src=x onerror=window.hacked=1>$x^$'


@pytest.fixture(scope="module")
def browser():
    path = (
        shutil.which("chromium")
        or shutil.which("chromium-browser")
        or shutil.which("google-chrome")
    )
    if not path and not os.environ.get("CI"):
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def show(browser):
    """Opens a folder's report, and fails on any request or error."""
    page, faults = browser.new_page(offline=True), []
    page.on(
        "request",
        lambda r: r.is_navigation_request() or r.url.startswith("data:") or faults.append(r.url),
    )
    page.on("pageerror", faults.append)
    page.on("console", lambda message: faults.append(message.text))

    def open_report(folder):
        page.goto(write_report(folder).as_uri())
        return page

    yield open_report
    assert page.evaluate("window.hacked") is None
    assert faults == []
    page.close()


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return run_here(
        tmp_path_factory.mktemp("run"),
        attack="cba(start=2)",
        clients=10,
        fraction_train=0.8,
        rounds=3,
        defense="feddlad",
        gate="default",
    )


def comparison(path, arguments, figures):
    """A comparison whose runs end with the (accuracy, attack success) that `figures` gives."""
    plan = make_plan(combinations(arguments), with_controls=True)
    write_index(path, plan.keys, {run.name: run.config for run in plan.runs})
    for run in plan.runs:
        folder, (accuracy, success) = RunFolder(path / run.name), figures(run.config)
        folder.begin(run.config)
        record = {"round": 1, "accuracy": accuracy, "attack_success": success, "class_recall": 0.9}
        folder.append(record | {"seconds": 1, "clients": [], "notes": []})
        facts = {"classes": list("0123456789"), "attackers": ["1"] * (run.config.attack != "none")}
        folder.write_summary(summarise(folder.records()) | facts, "completed")
    return Comparison.load(path)


def test_a_runs_report_shows_who_was_excluded_and_why(show, run):
    page, records = show(run.path), run.records()
    assert f"{run.summary()['accuracy']:.1%} accuracy" in page.inner_text("body > :first-child")
    titles = page.locator("svg text").all_text_contents()
    assert {"Accuracy", "Attack success", "Recall of the source class", "Gate score"} <= set(titles)
    assert page.locator(".map td[title]").count() == 24
    assert page.locator(".map td.attacked").count() == sum(len(r["attackers"]) for r in records) > 0
    rejected = next(c for c in records[2]["clients"] if c["status"] == "rejected")
    page.hover(f"td.rejected[title^='Round 3, client {rejected['client']}:']")
    assert page.is_visible("#tip")
    assert rejected["reason"] in page.inner_text("#tip")
    assert (
        page.locator(".samples img").evaluate_all("all => all.map(i => i.naturalWidth)") == [8] * 6
    )
    page.set_viewport_size({"width": 380, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 380


def test_hostile_names_stay_text(show, run, tmp_path):
    folder = RunFolder(shutil.copytree(run.path, tmp_path / "run"))
    records = folder.records()
    records[0]["clients"][0] |= {"client": HOSTILE, "reason": HOSTILE}
    folder.replace_records(records)
    folder.write_summary(folder.summary() | {"classes": [HOSTILE] * 10, "error": HOSTILE}, "failed")
    (folder.path / "triggered.json").write_text(json.dumps([{"text": HOSTILE}]))
    assert show(folder.path).inner_text("body").count(HOSTILE) >= 4


def test_hostile_values_stay_text_in_charts_and_csv(show, tmp_path):
    comparison(tmp_path, ["attack=cba", f"label-column=={HOSTILE[1:]},other"], lambda _: (0.9, 0.9))
    assert f"={HOSTILE[1:]}" in show(tmp_path).locator("svg text").all_text_contents()
    with (tmp_path / "results.csv").open() as file:
        assert next(csv.DictReader(file))["label-column"] == f"'={HOSTILE[1:]}"
    write_csv(tmp_path / "numbers.csv", ["@a"], [[-0.5]])
    assert (tmp_path / "numbers.csv").read_text() == "'@a\n-0.5\n"


def test_a_comparison_shows_the_table_the_spread_and_the_sweep(show, tmp_path):
    def figures(config):
        return (0.8, 1.0) if config.defense == "fedavg" else (0.6, 0.1 + 0.2 * config.seed)

    comparison(tmp_path, ["attack=cba", "poison-rate=0.1,0.5", "seed=0,1"], figures)
    page = show(tmp_path)
    assert "thorn held it to 20.0%" in page.inner_text("h1")
    cells = page.locator("table.data tr", has_text="thorn").first.locator("td").all_inner_texts()
    assert cells == ["thorn", *["0.200 ± 0.141", "0.600 ± 0.000", "+0.550 ± 0.141"] * 2]
    assert page.locator("svg text").all_text_contents().count("poison-rate") == 2
    page.locator("a").first.click()
    assert "fedavg reached 80.0%" in page.inner_text("h1")


@pytest.mark.parametrize(
    ("arguments", "attacked_fedavg", "expected"),
    [
        (["attack=cba"], (0.9, 0.04), "shows nothing about the defenses"),
        (["attack=cba"], (0.9, 0.0), "shows nothing about the defenses"),
        (
            ["attack=none,ipm", "defense=fedavg,median"],
            (0.895, None),
            "shows nothing about the defenses",
        ),
        (["attack=none,ipm", "defense=fedavg,median"], (0.5, None), "cost FedAvg 40.0 points"),
        (["attack=ipm", "defense=krum,median"], (0.5, None), "add defense=fedavg and attack=none"),
    ],
)
def test_a_defense_counts_only_where_the_attack_works_on_fedavg(
    tmp_path, arguments, attacked_fedavg, expected
):
    def figures(config):
        if config.defense == "fedavg" and config.attack != "none":
            return attacked_fedavg
        return 0.9, None if attacked_fedavg[1] is None else 0.0

    assert expected in comparison_headline(comparison(tmp_path, arguments, figures))[-1]


def test_a_table_from_several_versions_of_the_code_says_so(tmp_path):
    table = comparison(tmp_path, ["defense=median,thorn"], lambda _: (0.9, None))
    for codes, expected in [("aa", False), ("ab", True)]:
        for run, code in zip(table.runs, codes, strict=False):
            run.summary["versions"] = {"code": code}
        assert ("2 versions of fedthorn" in " ".join(comparison_headline(table))) == expected


def test_an_attack_that_beats_only_a_defense_is_reported(tmp_path):
    def figures(config):
        return 0.8, 0.07 if config.defense == "fedavg" else 0.99

    (sentence,) = comparison_headline(comparison(tmp_path, ["attack=fence"], figures))
    assert "got through thorn (99.0%)" in sentence


def test_ops_matches_the_papers_table():
    fedavg, feddlad = (
        {"accuracy": 0.913, "attack_success": 0.954},
        {"accuracy": 0.888, "attack_success": 0.007},
    )
    assert overall_score(feddlad, fedavg) == pytest.approx(0.965, abs=5e-4)


def test_detection_by_hand():
    statuses = ["rejected", "pardoned", "rejected", "rejected", "accepted", "invalid"]
    clients = [{"client": str(at), "status": status} for at, status in enumerate(statuses)]
    found = detection([{"attackers": ["0", "1", "5"], "clients": clients}])
    assert found == {"detection_precision": pytest.approx(1 / 3), "detection_recall": 0.5}


def test_a_folder_from_a_newer_release_is_refused(run, tmp_path):
    folder = shutil.copytree(run.path, tmp_path / "run")
    (folder / "summary.json").write_text(json.dumps(run.summary() | {"format": 99}))
    with pytest.raises(InputError, match="newer fedthorn"):
        write_report(folder)
