"""What reports say of the second opinion."""

import csv

import pytest

from fedthorn.reporting.comparison import Comparison
from fedthorn.reporting.comparison_sentences import comparison_headline
from fedthorn.reporting.run_sentences import checks_that_ran
from fedthorn.reporting.second_opinion import opinion_lines
from tests.reporting.support import comparison, made_up
from tests.reporting.test_report import HOSTILE
from tests.support import config


def opinion(classes=10, **changes):
    """Its worst pair is the last class into the first."""
    exposure = [[None if s == t else 0.05 for t in range(classes)] for s in range(classes)]
    exposure[-1][0] = 0.4
    return {
        "accuracy": 0.89,
        "attack_success": 0.03,
        "best_attack_success": 0.07,
        "overruled": 0.02,
        "trusted_test_accuracy": 0.8,
        "worst_accuracy": 0.6,
        "exposure": exposure,
        "examples": 500,
        "trusted": True,
        "private": False,
        "recalls": None,
        "open_classes": [],
        "cost": 0.008,
        "cost_at_most": 0.025,
        "expected_overruled": 0.04,
        "trusted_accuracy": 0.78,
    } | changes


def said(entry=None, **facts):
    summary = {"status": "completed", "accuracy": 0.9, "classes": list("abcdefghij")}
    return " ".join(opinion_lines(summary | facts | ({"second_opinion": entry} if entry else {})))


@pytest.mark.parametrize(("classes", "cells"), [(2, 2), (10, 90), (100, 20)])
def test_the_page_shows_the_worst_exposure_among_any_number_of_classes(
    show, tmp_path, classes, cells
):
    names = [HOSTILE, *(f"c{at}" for at in range(1, classes))]
    facts = {"classes": names, "second_opinion": opinion(classes)}
    made_up(tmp_path, config(attack="cba"), [{"attack_success": 0.99}], **facts)
    page = show(tmp_path)
    assert page.locator(".exposure td.number").count() == cells
    assert page.locator(".exposure tr", has_text="40%").inner_text().startswith(names[-1])
    assert page.locator("#quality td").all_inner_texts()[:3] == ["Accuracy", "90.0%", "89.0%"]
    assert "the trigger works on 3.0%" in page.inner_text("#simulation")
    assert f"turn 40% of class {names[-1]} into {HOSTILE}" in page.inner_text("body")
    page.set_viewport_size({"width": 380, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 380


def test_the_checked_figures_stand_beside_the_models_own():
    text = said(opinion())
    assert "2.0% on the test set, for an accuracy of 89.0% against the model's own 90.0%" in text
    assert "works on 3.0% of inputs, and the best attack with it would reach 7.0%" in text
    assert "costs at most 2.5 points of accuracy. It cost 0.8 on" in text
    assert "alone" not in text
    dearer = said(opinion(accuracy=0.83))
    assert "cost 7.0 points of accuracy on the test set" in dearer
    assert "95% confidence" not in dearer
    assert "alone does as well" in said(opinion(trusted_test_accuracy=0.9))


def test_a_class_that_pays_for_the_check_is_named():
    text = said(opinion(recalls=[0.88, None, 0.4]), recalls=[0.9, None, 0.7])
    assert "recall of these classes: c (from 70% to 40%)." in text


def test_without_a_test_set_only_estimates_are_given():
    unmeasured = dict.fromkeys(("accuracy", "attack_success", "trusted_test_accuracy", "cost"))
    text = said(opinion(**unmeasured, trusted_accuracy=0.95))
    assert "expected to overrule 4.0%" in text
    assert "95.0% against 90.0%, though on other examples" in text


def test_a_sites_copy_is_private_and_compared_on_the_sites_examples():
    text = said(opinion(private=True, unchecked_accuracy=0.7))
    assert "do not hand it on" in text
    assert "held-out examples, for an accuracy of 89.0% against the model's own 70.0%" in text
    assert "80.0% against 70.0%." in text


def test_untrusted_examples_claim_no_exposure():
    text = said(opinion(trusted=False, exposure=None))
    assert "could do is therefore unknown" in text
    assert "could still turn" not in text


def test_an_open_class_is_named_and_does_not_hide_the_worst_other_pair():
    entry = opinion(open_classes=["b"])
    for row in entry["exposure"]:
        row[1] = 1.0
    text = said(entry)
    assert "reach them freely: b." in text
    assert "Open classes aside, a backdoor could still turn 40% of class j into a" in text


@pytest.mark.parametrize("failed", [False, True])
def test_unchecked_answers_are_called_so_once_with_the_reason(failed):
    text = said(unchecked={"reason": "No labels.", "failed": failed})
    assert text == "The model's answers are unchecked. No labels."


def test_a_run_says_which_checks_ran():
    rounds = [
        {"clients": [{}], "protected": ran, "gate": {"score": score}}
        for ran, score in [(True, 0.0), (False, 0.3), (False, None)]
    ]
    repair = {"clients": [], "protected": True}
    text = checks_that_ran({"defense": "thorn", "gate": "default"}, [*rounds, repair])
    assert "the gate in 2 of 3 rounds; the full checks of thorn in 1 of 3 rounds" in text
    assert "only each reply's form" in checks_that_ran({"defense": "fedavg", "gate": "off"}, rounds)


def test_a_comparison_shows_checked_figures_only_where_there_are_some(show, tmp_path):
    table = comparison(tmp_path, ["attack=cba"], lambda _: (0.9, 0.99))
    assert "Checked" not in show(tmp_path).inner_text("body")
    thorn = table.runs[1].folder
    thorn.write_summary(thorn.summary() | {"second_opinion": opinion()}, "completed")
    (sentence,) = comparison_headline(Comparison.load(tmp_path))
    assert sentence.endswith("With the second opinion, it worked on 3.0% under thorn.")
    row = show(tmp_path).locator("table.data tr", has_text="thorn").first.inner_text().split()
    assert row[1:6] == ["0.990", "0.990", "0.030", "0.900", "0.890"]
    with (tmp_path / "results.csv").open() as file:
        assert [row["checked_attack_success"] for row in csv.DictReader(file)] == ["", "0.03"]
