import csv

import pytest

from fedthorn.reporting.audit_page import repair_sentences
from fedthorn.reporting.comparison import write_csv
from fedthorn.reporting.comparison_sentences import comparison_headline
from fedthorn.reporting.report import write_report
from fedthorn.reporting.run_page import run_warnings
from fedthorn.reporting.run_sentences import run_headline
from fedthorn.runs.figures import overall_score, summarise
from tests.reporting.support import comparison, made_up
from tests.support import config, run_here

HOSTILE = '"><script>window.hacked=1</script><img src=x onerror=window.hacked=1>$x^$'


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


def test_a_runs_report_shows_who_was_excluded_and_why(show, run):
    page, records = show(run.path), run.records()
    assert f"{run.summary()['accuracy']:.1%} accuracy" in page.inner_text("#simulation")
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


def test_hostile_names_stay_text(show, tmp_path):
    turn = {"client": HOSTILE, "reason": HOSTILE, "status": "rejected"}
    rounds = [{"clients": [turn], "notes": [HOSTILE], "recalls": [0.9, 0.9, 0.0]}]
    folder = made_up(tmp_path, config(), rounds, [{"text": HOSTILE}], classes=[HOSTILE] * 10)
    assert show(tmp_path).inner_text("body").count(HOSTILE) >= 6
    folder.fail(HOSTILE)
    assert HOSTILE in show(tmp_path).inner_text(".conclusion")


@pytest.mark.parametrize(
    ("recalls", "said"),
    [
        ([0.8, 0.3, 0.1, 0.0], True),
        ([0.9, 0.9, 0.9, 0.3], False),  # one bad round
        ([0.0, 0.0, 0.0, 0.8], False),  # a class that was learned late
        ([None] * 4, False),  # one that the test set lacks
    ],
)
def test_a_class_that_is_being_lost_is_in_the_headline_and_the_chart(show, tmp_path, recalls, said):
    rounds = [{"recalls": [0.9] * 7 + [recall] + [0.8] * 2} for recall in recalls]
    folder = made_up(tmp_path, config(), rounds, classes=list("abcdefghij"))
    page = show(tmp_path)
    assert ("“h”" in page.inner_text(".conclusion")) == (recalls[-1] in (0.0, 0.3))
    headline = run_headline(folder.settings(), folder.summary(), folder.records())
    assert ("Class h is being lost: its recall is 0.0%" in headline) == said
    assert ("class h, being lost" in page.locator("svg text").all_text_contents()) == said


@pytest.mark.parametrize(
    ("accuracy", "majority", "said"),
    [(0.11, 0.1, True), (0.3, 0.1, False), (0.95, 0.95, True), (0.99, 0.95, False)],
)
def test_a_model_that_only_guesses_is_called_so(tmp_path, accuracy, majority, said):
    made_up(tmp_path, config(), [{"accuracy": accuracy, "majority_share": majority}])
    assert ("near chance" in write_report(tmp_path).read_text()) == said


def test_charts_put_values_where_their_ticks_say(show, tmp_path):
    made_up(tmp_path, config(), [{"accuracy": value} for value in (0.2, 1.0, 0.6)])
    drawn = show(tmp_path).locator("svg").first
    heights = [mark.bounding_box()["y"] for mark in drawn.locator("circle").all()]
    ticks = [
        drawn.get_by_text(text, exact=True).first.bounding_box() for text in ("0.2", "1", "0.6")
    ]
    assert heights == pytest.approx([tick["y"] + tick["height"] / 2 for tick in ticks], abs=4)


def test_peaks_stand_beside_final_figures(show, tmp_path):
    def figures(config):
        return (0.9, 0.2, 1.0, 0.98) if config.defense == "fedavg" else (0.9, 0.1, 0.83, 0.02)

    comparison(tmp_path, ["attack=cba"], figures)
    page = show(tmp_path)
    assert "thorn held it to 2.0% (83.0% at its peak)" in page.inner_text("h1")
    assert "0.830" in page.locator("table.data tr", has_text="thorn").first.inner_text()
    page.locator("a").last.click()
    assert "2.0% of triggered inputs (83.0% at its peak)" in page.inner_text("#simulation")
    with (tmp_path / "results.csv").open() as file:
        assert [row["attack_success_peak"] for row in csv.DictReader(file)] == ["1.0", "0.83"]


def test_defenses_are_ranked_only_on_seeds_where_the_attack_worked(tmp_path):
    successes = {"fedavg": (0.98, 0.001), "median": (0.3, 0.0), "krum": (0.1, 0.45)}
    arguments = ["attack=cba", "defense=median,krum", "seed=0,1"]
    table = comparison(tmp_path, arguments, lambda c: (0.9, successes[c.defense][c.seed]))
    (sentence,) = comparison_headline(table)
    assert "worked on 98.0%" in sentence
    assert "on 1 of 2 seeds. The best of 2 defenses, krum, held it to 10.0%" in sentence
    assert "did not work on FedAvg with seed 1" in sentence
    assert table.groups[2].values("ops") == pytest.approx([1 - 0.1 / 0.98])


def test_a_defense_that_fails_on_one_seed_is_not_said_to_hold(tmp_path):
    def figures(config):
        return 0.9, 0.99 if config.defense == "fedavg" or config.seed == 2 else 0.0

    (sentence,) = comparison_headline(comparison(tmp_path, ["attack=cba", "seed=0,1,2"], figures))
    assert "thorn did not stop it on seed 2, for a mean of 33.0%" in sentence


def test_harm_to_accuracy_is_judged_seed_by_seed_too(tmp_path):
    def figures(config):
        harmed = (config.attack, config.defense, config.seed) == ("ipm", "fedavg", 0)
        return 0.87 if harmed else 0.9, None

    arguments = ["attack=none,ipm", "defense=fedavg,median", "seed=0,1"]
    sentence = comparison_headline(comparison(tmp_path, arguments, figures))[-1]
    assert "cost FedAvg 3.0 points of accuracy on 1 of 2 seeds" in sentence


def test_hostile_values_stay_text_in_charts_and_csv(show, tmp_path):
    comparison(tmp_path, ["attack=cba", f"text-column=={HOSTILE[1:]},other"], lambda _: (0.9, 0.9))
    assert f"…{HOSTILE[-23:]}" in show(tmp_path).locator("svg text").all_text_contents()
    with (tmp_path / "results.csv").open() as file:
        assert next(csv.DictReader(file))["text-column"] == f"'={HOSTILE[1:]}"
    write_csv(tmp_path / "numbers.csv", ["@a"], [[-0.5]])
    assert (tmp_path / "numbers.csv").read_text() == "'@a\n-0.5\n"


def test_a_comparison_shows_the_table_the_spread_and_the_sweep(show, tmp_path):
    def figures(config):
        return (0.8, 1.0) if config.defense == "fedavg" else (0.6, 0.1 + 0.2 * config.seed)

    comparison(tmp_path, ["attack=cba", "poison-rate=0.1,0.5", "seed=0,1"], figures)
    page = show(tmp_path)
    assert "thorn held it to 20.0%" in page.inner_text("h1")
    cells = page.locator("table.data tr", has_text="thorn").first.locator("td").all_inner_texts()
    assert cells == [
        "thorn",
        *["0.200 ± 0.141", "0.200 ± 0.141", "0.600 ± 0.000", "+0.550 ± 0.141"] * 2,
    ]
    assert page.locator("svg text").all_text_contents().count("poison-rate") == 3
    page.locator("a").first.click()
    assert "fedavg reached 80.0%" in page.inner_text("#simulation")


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
    found = summarise([{"attackers": ["0", "1", "5"], "clients": clients, "seconds": 1}])
    assert (found["detection_precision"], found["detection_recall"]) == (pytest.approx(1 / 3), 0.5)


def test_a_note_says_in_which_rounds_it_arose(tmp_path):
    rounds = [{}, {"notes": ["Often."]}, {"notes": ["Often.", "Once."]}]
    folder = made_up(tmp_path, config(), rounds)
    assert run_warnings(folder.summary(), folder.records()) == [
        "In 2 rounds, from round 2: Often.",
        "In round 3: Once.",
    ]


def test_the_peak_counts_from_the_first_attack_and_the_mean_over_five_evaluations():
    successes = [0.9, 0.2, 0.6, None, 0.3, 0.1, 0.3]
    records = [
        {"accuracy": success and 0.5, "attack_success": success, "seconds": 1, "clients": []}
        | {"attackers": ["0"] * (number in (2, 5))}
        for number, success in enumerate(successes, 1)
    ]
    assert summarise(records[:1])["attack_success_peak"] == 0.9
    found = summarise(records)
    assert (found["attack_success_peak"], found["attack_success_last5"]) == (
        0.6,
        pytest.approx(0.3),
    )


def test_detection_is_shown_only_where_a_client_was_judged(run, tmp_path):
    assert "Detection recall" in write_report(run.path).read_text()
    assert "etection" not in write_report(made_up(tmp_path / "r", config(), [{}]).path).read_text()


@pytest.mark.parametrize(("after", "said"), [(0.9, "No class lost"), (0.8, "b fared worst")])
def test_a_repair_names_a_class_only_if_it_lost(after, said):
    classes = [{"class": "a", "recall": [0.5, 0.6]}, {"class": "b", "recall": [0.9, after]}]
    repair = {"classes": classes, "accuracy": [1, 1], "examples": 9, "attack_success": [1, 0]}
    repair |= {"triggers": [], "blamed": [], "classes_without_examples": []}
    assert said in " ".join(repair_sentences(repair))


@pytest.mark.parametrize(
    ("unarmed", "start", "end"),
    [({1}, "In 1 of 2", ": (seed=1)."), ({0, 1}, "In every", "poison.")],
)
def test_a_caution_names_runs_only_if_it_spares_some(tmp_path, unarmed, start, end):
    table = comparison(tmp_path, ["seed=0,1"], lambda _: (0.9, None))
    for run in table.runs:
        run.summary["unarmed_attackers"] = ["1"] * (run.config.seed in unarmed)
    caution = comparison_headline(table)[-1]
    assert caution.startswith(start)
    assert caution.endswith(end)
