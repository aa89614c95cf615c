"""What an audit or a repair says, in the terminal and on its page."""

import shlex
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from fedthorn.errors import printable
from fedthorn.runs.audits import handed_on, read_audit
from fedthorn.runs.figures import FIGURE_NAMES, shown
from fedthorn.runs.folder import AUDIT, RunFolder
from fedthorn.runs.formats import Record

MOST_NAMED = 12


_MEANINGS = {
    "backdoor": (
        "Do not release this model. A backdoor is a hidden rule: whoever knows its trigger can "
        "choose the model's answer."
    ),
    "inconclusive": "Treat this model as one that has not been audited.",
    "nothing-found": (
        "That is no proof: the search often misses a backdoor whose author took care to hide it."
    ),
}


def audit_page(audit: Record) -> dict[str, Any]:
    run = audit["run"]
    return {
        "title": f"Audit of {Path(run['folder']).name}",
        "audit": audit,
        "headline": _headline(audit),
        "meaning": _MEANINGS[audit["verdict"]],
        "searched": _describe_search(audit),
        "trials": _describe_trials(audit),
        "cautions": _cautions(audit),
        "commands": _commands(audit),
        "config": {"run": run["folder"], "rounds": run["rounds"]},
    }


def audits_among(runs: Iterable[RunFolder]) -> list[dict[str, Any]]:
    """Those that `compare --audit` left in runs' folders, unless a run has gone on since."""
    pages = [
        (run, audit_page(handed_on(read_audit(run.path))))
        for run in runs
        if (run.path / AUDIT).is_file()
    ]
    return [
        page | {"defense": run.settings()["defense"], "attackers": summary["attackers"]}
        for run, page in pages
        if (summary := run.summary())["rounds"] == page["audit"]["run"]["rounds"]
    ]


def audit_sentences(audit: Record) -> list[str]:
    lines = [_headline(audit), *(doubt["text"] for doubt in audit["doubts"])]
    for finding in audit["findings"]:
        effect = _effect(finding, audit["noun"], finding["success"], "is")
        lines.append(
            "The evidence is the suspicious inputs themselves: the trigger in them was not rebuilt."
            if finding.get("from_suspects_alone")
            else f"{effect}, against {finding['success_without_trigger']:.0%} without."
        )
    if audit["verdict"] == "nothing-found":
        lines.append(_describe_trials(audit))
    if not audit["findings"]:
        lines.append(_describe_search(audit))
    commands = [f"{purpose}: {command}" for purpose, command in _commands(audit).items()]
    return [*lines, *(f"Note: {caution}" for caution in _cautions(audit)), *commands]


def repair_sentences(repair: Record) -> list[str]:
    if not repair.get("changed", True):
        return [
            "No backdoor was found, so the copy has the same model. --force unlearns the most "
            "suspicious triggers all the same, which can make a clean model worse."
        ]
    noun = repair.get("noun", "class")
    lines = [
        f"{_effect(found, noun, found['after'], 'is now')}, and {found['success']:.0%} was before."
        for found in repair["triggers"]
    ] or ["No backdoor was found. The model unlearned the most suspicious triggers all the same."]
    if None not in repair["attack_success"]:
        lines.append(
            "The simulated attack's success went from {:.1%} to {:.1%}.".format(
                *repair["attack_success"]
            )
        )
    else:
        lines.append("The real trigger may differ from those that were unlearned, and still work.")
    worst = min(repair["classes"], key=lambda row: row["recall"][1] - row["recall"][0])
    before, after = worst["recall"]
    fared = (
        f"{noun.capitalize()} {worst['class']} fared worst: its recall went from {before:.1%} to "
        f"{after:.1%}."
    )
    ((key, figures),) = (repair.get("headline") or {"accuracy": repair["accuracy"]}).items()
    name, (old, new) = FIGURE_NAMES[key], (shown(key, figure) for figure in figures)
    lines.append(
        f"{name[0].upper()}{name[1:]} went from {old} to {new} on {repair['examples']:,} other "
        f"examples. {fared if after < before else f'No {noun} lost any recall.'}"
    )
    if blamed := repair["blamed"]:
        lines.append(f"If you train on, leave out {_name_all('client', blamed)}, who taught it.")
    if missing := repair["classes_without_examples"]:
        lines.append(
            f"The examples lack {_name_all(noun, missing)}, whose recall may have suffered."
        )
    return lines


def _headline(audit: Record) -> str:
    if audit["verdict"] == "inconclusive":
        return "The audit is inconclusive: it found no backdoor, but cannot rule one out."
    if not audit["findings"]:
        return "No backdoor was found."
    first, blamed = audit["findings"][0], audit["blamed"]
    found = f"The model {first['confidence']} has a backdoor to {audit['noun']} {first['target']}"
    if not blamed:
        return f"{found}."
    return f"{found}, taught by {_name_all('client', blamed)} from round {_first_round(audit)}."


def _describe_search(audit: Record) -> str:
    searched = audit["searched"]
    kinds = "classes" if audit["noun"] == "class" else "answers"
    pairs = searched.get("pairs")
    scope = (
        f"{searched['targets']} target {kinds}" if pairs is None else f"{pairs} pairs of {kinds}"
    )
    text = f"For {scope}, on {searched['examples']} examples, the search tried "
    text += f"{searched['triggers']}."
    if audit["findings"]:
        return text
    strongest = searched["strongest"]
    nearest = (
        f"The most suspicious trigger scored {100 * strongest:.0f}, where the alarm is at 100."
        if strongest < 1
        else "One trigger was suspicious, but it hardly fools the model."
    )
    return f"{text} {nearest} A trigger of another kind would be missed."


def _describe_trials(audit: Record) -> str:
    if not (trials := audit["trials"]):
        return "The audit did not test whether it would have found a backdoor."
    return (
        f"To test itself, the audit planted {trials['planted']} backdoor(s) in copies of this "
        f"model, and found {trials['found']}."
    )


def _cautions(audit: Record) -> list[str]:
    """What the audit's doubts say already is left out."""
    cautions, history, searched = [], audit["run"]["history"], audit["searched"]
    said, noun = {doubt["cause"] for doubt in audit["doubts"]}, audit["noun"]
    if audit["run"].get("unvouched") and "unvouched" not in said:
        cautions.append(
            "The examples are rows of the run's own data that nobody vouches for. Poison among "
            "them can hide a backdoor, so give checked ones as reference=PATH."
        )
    if not history:
        cautions.append(
            "The run has no history of its clients' updates, so nobody can be named, and fewer "
            "backdoors are found."
        )
    elif audit["findings"] and not audit["blamed"]:
        cautions.append(
            "No small group of clients stands out as its source. Most clients may have trained it "
            "in, or it may be a weak spot that nobody planted."
        )
    if close := searched["close"]:
        cautions.append(
            f"The most suspicious trigger is {named_trigger(close)}, "
            f"towards {noun} {close['target']}."
        )
    if (init := audit["run"]["init"]) and "init" not in said:
        cautions.append(
            f"The run began from {printable(init, 500)}. A backdoor that was there already is "
            "missed, so audit that model's run too."
        )
    if (missing := searched["classes_without_examples"]) and not said:
        cautions.append(
            f"The examples lack {_name_all(noun, missing)}, so a trigger that works only "
            "there is missed."
        )
    return cautions


def _commands(audit: Record) -> dict[str, str]:
    run = audit["run"]
    if not audit["findings"] or (run["own_app"] and not run["arguments"]):
        return {}
    folder, words = run["folder"], ["fedthorn", "repair", run["folder"], *run["arguments"]]
    commands = {"To remove it": shlex.join([*words, "--out", f"{folder}-repaired"])}
    if audit["blamed"] and not run["own_app"]:
        words = ["fedthorn", "rollback", folder, "--without", ",".join(audit["blamed"])]
        words += ["--to", str(_first_round(audit) - 1)]
        words += ["--superlink", run["superlink"] or "NAME"] * run["deployed"]
        words += ["--out", f"{folder}-rolled-back"]
        commands["To train on without them"] = shlex.join(words)
    return commands


def _first_round(audit: Record) -> int:
    clients = (client for finding in audit["findings"] for client in finding["clients"])
    return int(min(client["since"] for client in clients if client["since"]))


def _effect(found: Record, noun: str, share: float, verb: str) -> str:
    source, target = found["source"], found["target"]
    return f"With {named_trigger(found)}, {share:.0%} of {noun} {source} {verb} called {target}"


def named_trigger(finding: Record) -> str:
    text = printable(finding["trigger"]["text"])
    return text if "png" in finding["trigger"] else f'"{text}"'


def _name_all(kind: str, names: Sequence[str]) -> str:
    listed = [printable(name, 60) for name in names[:MOST_NAMED]]
    if len(names) == 1:
        return f"{kind} {listed[0]}"
    last = f"{len(names) - MOST_NAMED} more" if len(names) > MOST_NAMED else listed.pop()
    return f"{kind}{'es' if kind.endswith('s') else 's'} {', '.join(listed)} and {last}"
