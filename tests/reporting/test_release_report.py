"""The page that is signed, and the model card that has the same facts."""

import hashlib
import json
import shlex
import shutil
import subprocess
from datetime import UTC, datetime
from pathlib import Path

import pytest
from huggingface_hub import ModelCard
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from fedthorn.reporting.conclusion import Conclusion, Level
from fedthorn.reporting.model_card import _escaped, model_card
from fedthorn.reporting.report import write_report
from fedthorn.reporting.run_facts import RunFacts
from fedthorn.reporting.run_sentences import run_headline
from fedthorn.runs.audits import read_audit, write_audit
from fedthorn.runs.folder import RunFolder
from tests.reporting.support import made_up
from tests.reporting.test_report import HOSTILE
from tests.reporting.test_second_opinion import opinion
from tests.support import config, fedthorn

SAMPLES = Path(__file__).parents[1] / "samples"
MARKDOWN = MarkdownIt("commonmark").enable(["table", "strikethrough"])
QUESTIONS = [
    *("What was trained", "How good it is", "Who was left out, and why"),
    *("What a backdoor could still do", "What the audit found", "What to do next"),
]


def turn(client, status="accepted", reason="it is fine"):
    return {"client": client, "status": status, "reason": reason}


def checked_run(path, rounds=({},), **facts):
    facts = {"second_opinion": opinion(attack_success=None)} | facts
    return made_up(path, config(), rounds, **facts)


def audited(folder, verdict, run=(), **changes):
    """With a stored audit that found a backdoor as its pattern."""
    audit = read_audit(SAMPLES / "format-2/audit")
    doubts = [{"cause": "few", "text": "There were too few examples."}]
    audit |= {"verdict": verdict, "doubts": doubts * (verdict == "inconclusive")}
    audit |= {"trials": {"planted": 3, "found": 3}} | changes
    audit["run"] |= {"model": folder.model_checksums(), "unvouched": False, **dict(run)}
    write_audit(audit, folder.path)


def card_of(folder):
    files = {"model.pt2": "0" * 64}
    facts = RunFacts.of(folder)
    return model_card(facts, usage="pass", notes=[], cautions=[], files=files, base_model="")


def test_the_page_answers_in_order_with_visible_reasons_and_prints(show, tmp_path):
    rounds = [
        {"clients": [turn("north"), turn("south", "rejected", f"its norm of {n} is too large")]}
        for n in range(150)
    ]
    folder = checked_run(tmp_path, rounds, client_names={"0": "north", "1": "south"})
    page = show(tmp_path)
    assert page.locator("main h2").all_inner_texts() == [
        f"{number}. {title}" for number, title in enumerate(QUESTIONS, 1)
    ]
    said, today = page.inner_text("main"), datetime.fromisoformat(folder.summary()["ended"])
    assert abs(datetime.now(UTC) - today).days == 0
    assert f"{today.day} {today:%B %Y}" in said
    assert hashlib.sha256((tmp_path / "model.safetensors").read_bytes()).hexdigest() in said
    assert "150 of 150 times (rounds 1 to 150)" in said
    assert "(round 150: its norm of 149 is too large" in said
    assert "no attack" not in page.inner_text("body").lower()
    assert str(tmp_path) not in page.content()
    page.emulate_media(media="print")
    page.set_viewport_size({"width": 672, "height": 900})  # A4 within its margins
    assert page.evaluate("document.documentElement.scrollWidth") <= 672


@pytest.mark.parametrize(
    ("verdict", "changes", "level", "said"),
    [
        (None, {}, Level.OPEN, "has not been audited"),
        ("nothing-found", {}, Level.RISK, "planted 3 backdoors"),
        ("nothing-found", {"trials": None}, Level.OPEN, "did not test whether"),
        ("nothing-found", {"run": {"model": ["other"]}}, Level.OPEN, "made for other weights"),
        ("nothing-found", {"run": {"unvouched": True}}, Level.OPEN, "could have been tampered"),
        ("inconclusive", {}, Level.OPEN, "There were too few examples."),
    ],
)
def test_only_a_tested_audit_of_these_weights_clears_them(tmp_path, verdict, changes, level, said):
    folder = checked_run(tmp_path)
    if verdict:
        audited(folder, verdict, **changes)
    assert Conclusion.of(RunFacts.of(folder)).level == level
    assert said in write_report(tmp_path).read_text()
    assert said in card_of(folder)


@pytest.mark.parametrize(
    ("rounds", "facts", "level"),
    [
        ([{"accuracy": 0.5, "majority_share": 0.5}], {}, Level.STOP),
        ([{}], {"attackers": ["1"]}, Level.STOP),
        ([{"accuracy": None}], {}, Level.OPEN),
        ([{}], {"second_opinion": None}, Level.OPEN),
        ([{}], {"second_opinion": opinion(trusted=False, exposure=None)}, Level.OPEN),
    ],
)
def test_a_clean_audit_does_not_outweigh_other_faults(tmp_path, rounds, facts, level):
    audited(folder := checked_run(tmp_path, rounds, **facts), "nothing-found")
    assert Conclusion.of(RunFacts.of(folder)).level == level


@pytest.mark.parametrize(
    ("name", "said"),
    [("model.safetensors", "Do not release this model."), ("audit.json", "not been audited")],
)
def test_a_changed_file_clears_nothing(tmp_path, name, said):
    audited(checked_run(tmp_path), "nothing-found")
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-3] + b"xyz")
    assert said in write_report(tmp_path).read_text()


def test_a_site_that_is_served_poorly_or_gains_nothing_is_in_the_conclusion(tmp_path):
    gain = {
        "figure": "accuracy",
        "value": 0.0,
        "interval": [-0.02, 0.02],
        "verdict": "as-well-alone",
    }
    sites = {
        "north": {"examples": 90, "accuracy": 0.5},
        "tiny": {"examples": 4, "accuracy": 0.5},
        "south": {"examples": 90, "accuracy": 0.9, "alone": {"accuracy": 0.9}, "gain": gain},
    }
    folder = checked_run(tmp_path, sites=sites, client_names={"0": "north"})
    said = " ".join(reason.text for reason in Conclusion.of(RunFacts.of(folder)).reasons)
    assert "only 50.0% at north." in said
    assert "about as well, or better, at south." in said


def test_attackers_whose_rounds_were_undone_are_not_said_to_attack(tmp_path):
    rollback, rounds = {"to": 0, "without": ["1"]}, [{"clients": [turn("0"), turn("2")]}]
    folder = made_up(tmp_path, config(attack="cba"), rounds, rollback=rollback)
    said = run_headline(folder.settings(), folder.summary(), folder.records())
    assert said.startswith("With 2 clients, rolled back to the start and then without 1")
    card = ModelCard(card_of(folder))
    assert "It holds none of the updates" in card.text
    assert {"rolled-back", "unchecked"} <= set(card.data.tags)
    assert "simulated-attack" not in card.data.tags


def test_names_stay_text_in_commands_and_in_the_card(tmp_path):
    name = f"{HOSTILE} 'a' $(touch x) `b` | [c](http://d) **e**\n---\n```"
    rounds = [
        {"clients": [turn("a"), turn(name, status, name)]} for status in ("accepted", "rejected")
    ]
    folder = checked_run(tmp_path, rounds, classes=[name] * 10, data_notes=[f"# {name}"])
    one_line = name.replace("\n", " ")
    tokens = MARKDOWN.parse(ModelCard(card_of(folder)).text)
    inline = [child for token in tokens for child in token.children or ()]
    assert {child.type for child in inline} == {"text", "strong_open", "strong_close"}
    assert sum(one_line in child.content for child in inline) >= 5
    (command,) = [t.content for t in tokens if t.type == "fence" and "rollback" in t.content]
    echo = ["sh", "-c", f'fedthorn() {{ printf %s "$4"; }}; {command}']
    assert subprocess.check_output(echo, cwd=tmp_path, text=True) == one_line


@settings(max_examples=200, derandomize=True, deadline=None)
@given(
    st.text(st.sampled_from("ab1 _*#-+=.)([]<>&;!`\\|~$:/"), min_size=1).map(str.strip).filter(bool)
)
def test_any_text_reads_back_from_markdown(plain):
    opened, content, _ = MARKDOWN.parse(_escaped(plain))
    assert opened.type == "paragraph_open"
    assert [(child.type, child.content) for child in content.children] == [("text", plain)]


def test_a_table_shows_only_its_own_settings(show, tmp_path):
    run = shutil.copytree(SAMPLES / "format-2/table", tmp_path / "run")
    page = show(run)
    keys = {line.split(" = ")[0] for line in page.locator(".settings div").all_inner_texts()}
    assert {"label-column", "attack", "defense"} <= keys
    assert not keys & {"image-size", "max-tokens", "target-phrase", "on-alarm", "data-dir"}
    assert "north (client 1)" in page.inner_text("#trained")
    assert "a date that was not recorded" in page.inner_text("#trained")
    assert "cba" not in page.inner_text("main")
    assert "cba" in page.inner_text("#simulation")


def test_the_pages_commands_work_and_an_export_has_a_card(tmp_path, monkeypatch):
    run = RunFolder(tmp_path / "a run")
    fedthorn(
        "run", "dataset=breast-cancer", "clients=3", "rounds=2", "reference=150", "--out", run.path
    )
    monkeypatch.chdir(run.path)
    (command,) = [s.command for s in Conclusion.of(RunFacts.of(run)).steps if "audit" in s.command]
    fedthorn(*shlex.split(command)[1:-1])  # but for --strict, whose status depends on the verdict
    assert "An audit searched this model" in (run.path / "report.html").read_text()
    verdict = json.loads((run.path / "audit.json").read_text())["verdict"]
    for flags, figures in (([], run.summary()["second_opinion"]), (["--unchecked"], run.summary())):
        fedthorn("export", ".", *flags, "--out", out := tmp_path / f"model{len(flags)}")
        card = ModelCard.load(out / "README.md")
        assert card.data.pipeline_tag == "tabular-classification"
        assert f"audit-{verdict}" in card.data.tags
        assert (
            ("unchecked" in card.data.tags) == ("answers are unchecked" in card.text) == bool(flags)
        )
        assert card.data.eval_results[0].metric_value == pytest.approx(
            figures["accuracy"], abs=1e-4
        )
        assert all(f"## {title}" in card.text for title in QUESTIONS)
        assert hashlib.sha256((out / "model.pt2").read_bytes()).hexdigest() in card.text
