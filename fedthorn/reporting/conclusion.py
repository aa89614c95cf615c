"""Whether a run's model can be released, why not, and what to do next."""

import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple, Self

from fedthorn.errors import printable
from fedthorn.reporting.audit_page import audit_sentences
from fedthorn.reporting.cautions import listed
from fedthorn.reporting.quality import (
    mostly_false_alarms,
    mostly_missed,
    only_guesses,
    poorly_served,
    quality_table,
)
from fedthorn.reporting.run_facts import COUNTED, RunFacts
from fedthorn.reporting.run_sentences import how_it_stopped
from fedthorn.reporting.second_opinion import trusted_alone, worst_exposure
from fedthorn.runs.formats import Record
from fedthorn.runs.opinions import SECOND_OPINION, has_trusted_reference

# What happened in this share of the rounds is worth a line in the conclusion.
MOSTLY = 0.5
_CLEAN = "PATH stands for labelled examples that you have checked, and that no site could alter."


class Level(IntEnum):
    STOP = 0  # something is known to be wrong
    OPEN = 1  # a check is missing, or could not tell
    RISK = 2  # for the signer to weigh


HEADLINES = {
    Level.STOP: "Do not release this model.",
    Level.OPEN: "Do not release this model yet: a check is missing or unsettled.",
    Level.RISK: "The audit found no backdoor. Release only if you accept the risks below.",
}


class Step(NamedTuple):
    text: str
    command: str = ""


_DEFEND = Step("Train your next model with a defense, such as defense=thorn.")


class Reason(NamedTuple):
    level: Level
    text: str
    steps: tuple[Step, ...] = ()


@dataclass(frozen=True)
class Conclusion:
    """Its commands are for the run's folder, since a report that is handed on names no path."""

    level: Level
    reasons: list[Reason]
    steps: list[Step]

    @classmethod
    def of(cls, run: RunFacts) -> Self:
        reasons = list(_of_training(run))
        if run.summary["status"] == "completed":
            reasons += [*_of_audit(run), *_of_quality(run), *_of_answers(run), *_of_history(run)]
        reasons.sort(key=lambda reason: reason.level)
        level = reasons[0].level
        steps = list(dict.fromkeys(step for reason in reasons for step in reason.steps))
        return cls(level, reasons, steps + (_release(run) if level == Level.RISK else []))

    @property
    def headline(self) -> str:
        return HEADLINES[self.level]


def _of_training(run: RunFacts) -> Iterator[Reason]:
    resume = _command("run", "--out", ".", "--resume", *_superlink(run))
    step = Step("If it is no longer running, mend any cause of failure and resume it.", resume)
    if run.is_own_app:
        step = Step("If your Flower app is no longer running, start it again with resume=True.")
    if stopped := how_it_stopped(run.settings, run.summary):
        yield Reason(Level.STOP, stopped, (step,))
    if any(
        found.path.name in run.checksums and found.path.parent == run.folder.path
        for found in run.damage
    ):
        text = "The file of the model's weights is damaged, or is not the one that was trained."
        yield Reason(Level.STOP, text, (Step("Restore the run's folder from a sound copy."),))
    if run.attackers:
        text = "It comes from a test, in which simulated attackers took part in the training."
        yield Reason(Level.STOP, text, (Step("For a model to release, train with attack=none."),))


def _of_audit(run: RunFacts) -> Iterator[Reason]:
    given = ["reference=PATH"] * (not _has_clean_examples(run))
    if run.is_own_app:
        given = ["reference=PATH", "--model", "MODULE:FACTORY"]
    if not (audit := run.audit):
        if run.target == "response":
            yield Reason(Level.OPEN, "Nobody has searched it for a backdoor, and fedthorn cannot.")
            return
        earlier = run.stored_audit
        if isinstance(earlier, dict) and earlier["verdict"] == "backdoor":
            yield Reason(Level.RISK, "An audit found signs of a backdoor in an earlier version.")
        step = _audit_step(run, "Audit the model, which brings the run's report up to date.", given)
        yield Reason(
            Level.OPEN,
            "It has not been audited for a backdoor, a hidden rule that an attacker can set off.",
            (step,),
        )
    elif audit["verdict"] == "backdoor":
        yield Reason(Level.STOP, audit_sentences(audit)[0], tuple(_removal(run, audit)))
    elif audit["verdict"] != "nothing-found" or audit["run"].get("unvouched"):
        text = audit_sentences(audit)[0]
        if audit["verdict"] == "nothing-found":
            text = "The audit found nothing, but its examples could have been tampered with."
        advice = (
            "Audit it again with twice as many examples or more. If that settles nothing, a "
            "release rests on your trust in the sites, and on the second opinion if it has one."
        )
        yield Reason(Level.OPEN, text, (_audit_step(run, advice, given or ["reference=PATH"]),))
    elif not audit["trials"]:
        text = "The audit found nothing, but did not test whether it would have found a backdoor."
        yield Reason(
            Level.OPEN,
            text,
            (_audit_step(run, "Repeat the audit, which now tests itself.", given),),
        )
    else:
        yield Reason(
            Level.RISK,
            "An audit is a search, and can miss a backdoor of another kind. In trials it cleared "
            "about one backdoored model in ten.",
        )


def _audit_step(run: RunFacts, advice: str, given: list[str]) -> Step:
    own = " It is a .npz file, and MODULE:FACTORY builds your model." * ("--model" in given)
    clean = f" {_CLEAN}{own}" if given else ""
    # The last audit may have used the folder that was suggested for it.
    again = "".join(filter(str.isdigit, (run.audit or {}).get("run", {}).get("date") or ""))[4:14]
    out = _out(run, f"audit-after-{again}" if again else "audit")
    return Step(advice + clean, _command("audit", ".", *given, *out, "--strict"))


def _removal(run: RunFacts, audit: Record) -> Iterator[Step]:
    given, blamed = audit["run"]["arguments"], audit["blamed"]
    if who := run.names(blamed):
        yield _inquiry(who)
    if blamed and not run.is_own_app:
        text = f"Train again without {who}, and then read the new run's report."
        yield Step(text, _rollback(run, blamed))
    text = f"{'Or make' if blamed and not run.is_own_app else 'Make'} a copy that unlearns the "
    text += "trigger, and audit that copy."
    if run.is_own_app and not given:
        yield Step(f"{text} In Python, fedthorn.repair_model does so.")
    else:
        text += " PATH stands for what the audit was given." * any("=PATH" in w for w in given)
        yield Step(text, _command("repair", ".", *given, *_out(run, "repaired")))


def _inquiry(who: str) -> Step:
    return Step(f"Have the data of {who} checked, and who had access to it, before you trust it.")


def _of_quality(run: RunFacts) -> Iterator[Reason]:
    if only_guesses(run.summary):
        step = Step("Check the data and its labels, and train again.")
        yield Reason(Level.STOP, "It does little better than guessing.", (step,))
    elif not quality_table(run).rows:
        step = Step("Measure the model on examples that it was not trained on.")
        yield Reason(Level.OPEN, "Nothing measured how good it is.", (step,))
    elif missed := mostly_missed(run):
        yield Reason(Level.RISK, f"It misses most cases of a class: {listed(missed)}.")
    if wrong := mostly_false_alarms(run):
        yield Reason(Level.RISK, f"Most of its answers of a rare class are wrong: {listed(wrong)}.")
    if low := poorly_served(run):
        text = f"Its accuracy is only {listed(low)}. Do not use it there until you know why."
        yield Reason(Level.RISK, text)
    gains = {site: e["gain"] for site, e in run.summary.get("sites", {}).items() if "gain" in e}
    if alone := [site for site, gain in gains.items() if gain["verdict"].endswith("alone")]:
        text = "A model of the site's own data alone does about as well, or better, at"
        yield Reason(Level.RISK, f"{text} {run.names(alone)}.")
    if unclear := [site for site, gain in gains.items() if gain["verdict"] == "unclear"]:
        text = "There are too few test examples to show a gain over training alone at"
        yield Reason(Level.RISK, f"{text} {run.names(unclear)}.")
    if run.opinion and trusted_alone(run.summary):
        text = f"A small model of only {run.opinion['examples']:,} examples does as well."
        yield Reason(Level.RISK, text)


def _of_answers(run: RunFacts) -> Iterator[Reason]:
    command = _command("second-opinion", ".", "reference=PATH", *_out(run, "checked"))
    advice = (
        "Make a copy for your own use, with answers checked against examples at PATH that you "
        "trust. For a model to hand on, give them to a new run as reference=PATH."
    )
    steps = (Step(advice, command),)
    if not (opinion := run.opinion):
        if run.is_own_app:
            steps = (Step("Check its answers in your own code, with fedthorn.SecondOpinion."),)
        elif run.folder.summary().get(SECOND_OPINION):
            steps = (Step("For checked answers, use fedthorn predict on the run itself."),)
        text = "Its answers are unchecked, so nothing limits what a backdoor could do."
        yield Reason(Level.OPEN, text, () if run.target == "response" else steps)
    elif not opinion["trusted"]:
        text = "Its answers are checked against examples that could have been tampered with."
        yield Reason(Level.OPEN, text, steps)
    else:
        if exposure := worst_exposure(run.summary, brief=True):
            yield Reason(Level.RISK, f"{exposure} That is a what-if, and not a finding.")
        if open_classes := opinion["open_classes"]:
            yield Reason(Level.RISK, f"Nothing limits a backdoor into {listed(open_classes)}.")


def _of_history(run: RunFacts) -> Iterator[Reason]:
    if repair := run.summary.get("repair"):
        text = "It was repaired" + " after an audit found a backdoor" * bool(repair["triggers"])
        yield Reason(Level.RISK, f"{text}. A repair can leave the real trigger working.")
    if rollback := run.summary.get("rollback"):
        who = run.names(rollback["without"])
        yield Reason(Level.RISK, f"It was rolled back, and retrained without {who}.")
    if run.settings["defense"] == "fedavg" and run.settings["gate"] == "off":
        yield Reason(Level.RISK, "It was trained with no defense.", (_DEFEND,))
    rounds = [record for record in run.records if record["clients"]]
    weak = sum(not record.get("protected") for record in rounds)
    if run.settings["defense"] != "fedavg" and weak and weak >= MOSTLY * len(rounds):
        text = f"The defense could not run all of its checks in {weak} of {len(rounds)} rounds."
        yield Reason(Level.RISK, text)
    if alarms := sum(record.get("gate", {}).get("alarm", False) for record in rounds):
        yield Reason(Level.RISK, f"An alarm was raised in {alarms} of {len(rounds)} rounds.")
    rejected = [
        client
        for client, own in run.clients.items()
        if len(own.among(["rejected"])) >= MOSTLY * own.turns
    ]
    if rejected:
        who = run.names(rejected)
        steps = [_inquiry(who)]
        always = all(not run.clients[client].among(COUNTED) for client in rejected)
        when = "throughout" if always else "in half or more of the rounds"
        text = (
            f"The defense left out {who} {when}. It cannot tell whether "
            "the data there is tampered with, or only unusual."
        )
        counted = [client for client in rejected if run.clients[client].among(COUNTED)]
        if counted and len(counted) < len(run.clients) and not run.is_own_app:
            advice = "If it was tampered with, train again without the updates that did count."
            steps.append(Step(advice, _rollback(run, counted)))
        yield Reason(Level.RISK, text, tuple(steps))


def _release(run: RunFacts) -> list[Step]:
    export = _command("export", ".", *_out(run, "model"))
    return [
        Step("If you accept the risks, export the model. A model card goes with it.", export),
        Step(
            "In use, watch the share of answers that are overruled. Far more than "
            f"{run.opinion['expected_overruled']:.1%} means an attack, or data of another kind."
        ),
    ]


def _has_clean_examples(run: RunFacts) -> bool:
    settings = run.folder.settings()
    if run.is_deployed and str(settings["dataset"]).startswith("site-"):
        return str(settings["reference"]).startswith("/")
    return has_trusted_reference(run.summary, settings)


def _rollback(run: RunFacts, clients: list[str]) -> str:
    without = ",".join(printable(client, 1000) for client in clients)
    words = ["--without", without, *_superlink(run), *_out(run, "rolled-back")]
    return _command("rollback", ".", *words)


def _superlink(run: RunFacts) -> list[str]:
    return ["--superlink", run.summary.get("superlink") or "NAME"] * run.is_deployed


def _out(run: RunFacts, what: str) -> list[str]:
    """Beside the run, under a name that no other run's commands use."""
    return ["--out", f"../{what}-{run.short_checksum[:8]}"]


def _command(*words: str) -> str:
    return shlex.join(["fedthorn", *(printable(word, 100_000) for word in words)])
