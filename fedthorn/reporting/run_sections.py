"""The questions that a run's report and its model card answer, in the order of a release review."""

import json
from collections.abc import Iterator, Sequence
from itertools import groupby

from fedthorn.reporting.audit_page import audit_page, audit_sentences, named_trigger
from fedthorn.reporting.blocks import Block, Section, details, note, section, table, text, warnings
from fedthorn.reporting.cautions import about_clients, counted, figure_of, listed, unarmed_attackers
from fedthorn.reporting.conclusion import Conclusion, Level
from fedthorn.reporting.quality import quality
from fedthorn.reporting.run_facts import COUNTED, EXCLUDED, Participation, RunFacts, day
from fedthorn.reporting.run_sentences import checks_that_ran, round_notes, run_headline
from fedthorn.reporting.second_opinion import (
    opinion_cautions,
    opinion_effect,
    opinion_under_attack,
    worst_exposure,
)
from fedthorn.runs.figures import headline
from fedthorn.runs.folder import SAVED_MODEL, UNAUDITED
from fedthorn.runs.opinions import why_unchecked

MAX_NAMED = 100
MAX_SPANS = 6
_INPUTS = {"tables": "a row of a table", "images": "an image", "text": "a text"}
_STATUSES = {
    "rejected": "The defense judged its update suspicious",
    "invalid": "Its reply was unusable",
    "no-reply": "It did not reply",
}
_NO_MOTIVE = "The audit points to a site by its updates. That proves neither fault nor intent."
_UNTESTED = "But it did not test whether it can find one in such a model, so that shows little."
_ESTIMATE = (
    "That estimate is for triggers that do not fool the second opinion too. Others could do more."
)
_LEADS = {
    Level.STOP: "What is wrong:",
    Level.OPEN: "To settle before a release:",
    Level.RISK: "Risks to weigh:",
}


def title(run: RunFacts) -> str:
    dataset = run.settings.get("dataset", "your Flower app").removeprefix(".../")
    if run.is_own_app:
        return f"Federated model from {dataset}"
    return "Federated model of " + (
        f"the sites' {dataset[5:]}" if dataset.startswith("site-") else dataset
    )


def conclusion_blocks(conclusion: Conclusion) -> list[Block]:
    by_level = groupby(conclusion.reasons, key=lambda reason: reason.level)
    return [Block("list", _LEADS[level], [[r.text] for r in found]) for level, found in by_level]


def run_sections(run: RunFacts, conclusion: Conclusion) -> list[Section]:
    sections = [section("trained", "What was trained", _training(run))]
    if run.records:
        sections += [
            section("quality", "How good it is", quality(run)),
            section("left-out", "Who was left out, and why", _left_out(run)),
            section("backdoor", "What a backdoor could still do", _backdoor(run)),
            section("audit", "What the audit found", _audit(run)),
        ]
    return [*sections, section("next", "What to do next", _next(conclusion))]


def simulation(run: RunFacts) -> Section | None:
    """What only a simulation knows, since it made the attack itself."""
    summary = run.summary
    if not run.records or not (summary.get("attackers") or summary["attack_success"] is not None):
        return None
    who = run.names(run.attackers, MAX_NAMED)
    blocks = [
        note("A real run has none of these figures, since nobody knows who attacks it, or how."),
        text(
            run_headline(run.settings, summary, run.records)
            if summary["status"] == "completed"
            else None
        ),
        text(who and f"The attackers were: {who}. Neither the defense nor the audit was told."),
        text(opinion_under_attack(summary) if run.opinion else None),
        *warnings([unarmed_attackers(summary)]),
    ]
    figures = {
        "attack_success": "Attack success: triggered inputs that got the attacker's answer",
        "attack_success_peak": "Peak attack success, over all rounds",
        "class_recall": "Recall of the source class, which the attack is about",
        "detection_precision": "Detection precision: rejections that hit an attack",
        "detection_recall": "Detection recall: judged attacks that were rejected",
    }
    rows = [(name, f"{summary[k]:.1%}") for k, name in figures.items() if summary[k] is not None]
    blocks.append(table(("Figure", "Model alone"), rows))
    if summary["attack_success"] is not None:
        blocks.append(
            note(
                "Low attack success means little unless the same attack works with no defense.",
                "The command fedthorn compare runs both.",
            )
        )
    return section("simulation", "Simulated attack: a test, not a real event", blocks)


def _training(run: RunFacts) -> Iterator[Block]:
    settings, party = run.settings, run.party
    rows = [("Model", _model(run))]
    if schema := run.summary.get(SAVED_MODEL, {}).get("agreed", {}).get("table-schema"):
        rows.append(("Its inputs", listed([c["name"] for c in json.loads(schema)["columns"]], 20)))
    rows += [("When", _when(run)), ("Data", _data(run))]
    if clients := _clients(run):
        rows.append(
            (
                f"{len(clients):,} {party}s" if len(clients) > 1 else f"1 {party}",
                listed(clients, MAX_NAMED),
            )
        )
    if vouched := settings.get("vouch"):
        rows.append(
            ("Trusted", f"{vouched.replace('+', ', ')}, on the word of whoever ran the training.")
        )
    if settings.get("init"):
        rows.append(("Began from", f"{settings['init']}, and keeps any backdoor that was in it."))
    rows += [
        ("Checksum", f"{digest} (the SHA-256 fingerprint of {name})")
        for name, digest in run.checksums.items()
    ]
    yield Block("pairs", rows=rows)
    yield from warnings(_changes(run))
    yield from warnings(map(str, run.damage))
    if "model" in settings:
        yield from details([f"The model's architecture is {settings['model']}."])
    yield from details(run.summary.get("data_notes", ()))


def _model(run: RunFacts) -> str:
    if run.is_own_app:
        return "That of your own Flower app. fedthorn saw only its weights."
    name, classes = run.settings["model"], run.summary.get("classes", ())
    if not (run.kind and classes):
        return f"{name}."
    given, column = _INPUTS.get(run.kind, "an array of numbers"), run.settings["label-column"]
    is_named = column != "label" and not run.settings["dataset"].startswith("site-")
    what = f"“{column}”" if is_named else "its label"
    jobs = {
        "response": "writes a response to a prompt",
        "number": f"reads {given} and predicts {f'{what}, ' * is_named}a number",
        "labels": f"reads {given} and says which of these labels apply: {listed(classes, 12)}",
        "class": f"reads {given} and predicts {what}, one of: {listed(classes, 12)}",
    }
    return f"It {jobs[run.target]}."


def _when(run: RunFacts) -> str:
    if not run.records:
        return "No round has finished."
    days = [day(run.summary[key]) for key in ("started", "ended") if key in run.summary]
    if len(days) == 2:
        when = f"On {days[0]}" if days[0] == days[1] else f"From {days[0]} to {days[1]}"
    else:
        when = f"Until {days[0]}" if days else "On a date that was not recorded"
    rounds = counted(len(run.records) - ("repair" in run.summary), "round")
    return (
        f"{when}{' (UTC)' * bool(days)}, in {rounds}. In a round, {run.party}s train the model on "
        "their own data, and the server combines the updates that they send."
    )


def _data(run: RunFacts) -> str:
    if run.is_own_app:
        return "The clients' own, which fedthorn did not see."
    dataset = run.settings["dataset"].removeprefix(".../")
    if run.is_deployed:
        own = "Each site's own, which stayed there and which the server could not inspect."
        return own if dataset.startswith("site-") else f"{dataset}, at sites on their own machines."
    if "deployed" not in run.summary and not run.records:
        return f"{dataset}."
    if run.summary.get("client_names"):
        return (
            f"{dataset}, with all sites' records in one place. The sites ran nothing themselves: "
            "one machine played each site's part, on that site's records."
        )
    return f"{dataset}, divided among made-up clients. One machine simulated them all."


def _clients(run: RunFacts) -> list[str]:
    """Those that were ever asked, with how much each held where a simulation knows that."""
    counts = run.summary.get("class_counts", {}) if run.target == "class" else {}
    if run.party == "client" and not run.is_own_app:
        counts = {}
    return [
        run.name(client)
        + (f" ({counted(sum(counts[client]), 'example')})" if client in counts else "")
        for client in run.clients or run.summary.get("sites", ())
    ]


def _changes(run: RunFacts) -> Iterator[str]:
    if rollback := run.summary.get("rollback"):
        without, to = rollback["without"], rollback["to"]
        kept = [c for c in without if c in run.clients and run.clients[c].among(COUNTED)]
        yield (
            f"This model was rolled back to {f'round {to}' if to else 'the start'}, and retrained "
            f"from there without {run.names(without)}. "
            + (
                f"It still holds earlier updates of {run.names(kept)}."
                if kept
                else "It holds none of the updates from there."
            )
        )
    if repair := run.summary.get("repair"):
        later = " It has been trained further since." * (len(run.records) > repair["round"])
        what = "the triggers that an audit found" if repair["triggers"] else "suspected triggers"
        yield (
            f"This model was repaired, which its records count as round {repair['round']}: it "
            f"unlearned {what}. The figures below are from after that.{later}"
        )


def _left_out(run: RunFacts) -> Iterator[Block]:
    party = run.party
    out = {client: own for client, own in run.clients.items() if own.among(EXCLUDED)}
    barred = run.settings.get("without", "").replace("+", ", ")
    if out:
        yield text(
            f"{len(out):,} of {counted(len(run.clients), party)} had updates left out.",
            f"That does not make a {party} an attacker: an honest one with unusual data, a fault "
            "or a broken link is left out too. The model may serve it less well.",
        )
        worst_first = sorted(out, key=lambda client: -len(out[client].among(EXCLUDED)))
        rows = [(run.name(client), *_exclusions(out[client])) for client in worst_first]
        yield table((party.title(), "Left out", "Why"), rows)
    else:
        yield text(
            f"No {'other ' * bool(barred)}{party} was left out of any round that it was asked to "
            "join. That does not show that all were honest, or that their data was sound."
        )
    if barred:
        yield text(f"Whoever ran the training chose to leave out {barred}.")
    yield text(*(n for n in run.summary.get("data_notes", ()) if n.endswith(" was revoked.")))
    if (run.settings["defense"], run.settings["gate"]) == ("fedavg", "off"):
        yield text("No defense screened the updates.")
    else:
        yield text("A defense screened the updates, but an attack can pass it.")
    yield from warnings(about_clients(run.summary))
    yield from details([checks_that_ran(run.settings, run.records), *round_notes(run.records)])


def _exclusions(own: Participation) -> tuple[str, str]:
    rounds = own.among(EXCLUDED)
    reasons = [
        f"{_STATUSES[status]} (round {round_}: {why.rstrip('.')})."
        for status, (round_, why) in own.reasons.items()
    ]
    when = f"{len(rounds):,} of {own.turns:,} times ({_spans(rounds)})"
    return when, "\n".join(reasons) or "Long ago. The file rounds.jsonl has the reasons."


def _spans(rounds: Sequence[int]) -> str:
    runs = groupby(enumerate(rounds), key=lambda pair: pair[1] - pair[0])
    spans = [[round_ for _, round_ in pairs] for _, pairs in runs]
    named = [f"{span[0]} to {span[-1]}" if span[1:] else str(span[0]) for span in spans]
    more = ", ..." * (len(named) > MAX_SPANS)
    return f"round{'s' * (len(rounds) > 1)} {', '.join(named[:MAX_SPANS])}{more}"


def _backdoor(run: RunFacts) -> Iterator[Block]:
    yield note(
        f"A backdoor is a hidden rule that a {run.party} has taught the model: inputs with a "
        "certain mark, the trigger, get the answer that the attacker chose. Good figures do not "
        "rule one out. This section says what one could do, and not whether there is one."
    )
    if unchecked := why_unchecked(run.summary):
        yield from warnings([f"The model's answers are unchecked. {unchecked.reason}"])
        yield text("If it holds a backdoor, whoever knows the trigger can choose its answer.")
        return
    effect, cost = opinion_effect(run.summary)
    yield text(
        "The second opinion is a small, separate model, made from a few labelled examples. It "
        "overrules answers that it finds implausible, which limits what a backdoor can choose.",
        effect,
        _origin_of_examples(run),
    )
    at_worst, main = None, headline(run.summary)
    if main and run.opinion["trusted"] and (left := run.opinion.get(f"worst_{main}")) is not None:
        at_worst = (
            "A model that always chose the worst answer that the second opinion allows would have "
            f"{figure_of(main, left)}."
        )
    if exposure := worst_exposure(run.summary, brief=True):
        yield text(exposure, _ESTIMATE, at_worst)
    yield from details([worst_exposure(run.summary), cost])
    yield from warnings(opinion_cautions(run.summary))


def _origin_of_examples(run: RunFacts) -> str | None:
    reference, sites = str(run.settings["reference"]), run.settings["reference-sites"]
    if run.opinion["private"] or not run.opinion["trusted"]:
        return None  # a caution says where they are from
    if "/" in reference:
        return f"Its examples are those of {reference.removeprefix('.../')}."
    return f"Its examples come from {sites.replace('+', ', ')}." if sites else None


def _audit(run: RunFacts) -> Iterator[Block]:
    if not (audit := run.audit):
        earlier = run.stored_audit
        if isinstance(earlier, dict):
            why = (
                "The last audit was made for other weights: an earlier state of the model, before "
                f"it was changed. Of that it said: “{audit_sentences(earlier)[0]}”"
            )
        else:
            why = str(earlier or run.summary.get(UNAUDITED) or "")
        yield text(
            "This model has not been audited, so nothing shows whether it holds a backdoor.", why
        )
        return
    page, date, trials = audit_page(audit), audit["run"].get("date"), audit["trials"]
    yield text(
        f"An audit searched this model for a backdoor{f' on {day(date)}' if date else ''}.",
        audit_sentences(audit)[0],
        *(doubt["text"] for doubt in audit["doubts"]),
        *(
            f"With the trigger that it found, {named_trigger(found)}, {found['success']:.0%} of "
            f"“{found['source']}” is called “{found['target']}”, against "
            f"{found['success_without_trigger']:.0%} without."
            for found in audit["findings"]
            if not found.get("from_suspects_alone")  # then it rebuilt no trigger
        ),
        "Whether the second opinion stops it was not measured."
        if audit["findings"] and run.opinion
        else None,
        _UNTESTED if audit["verdict"] == "nothing-found" and not trials else None,
        _NO_MOTIVE if audit["blamed"] else None,
        trials
        and f"To test itself, it planted {counted(trials['planted'], 'backdoor')} in copies of "
        f"the model, and found {trials['found']}.",
    )
    yield from warnings(page["cautions"])
    yield from details([page["searched"]])


def _next(conclusion: Conclusion) -> Iterator[Block]:
    if not conclusion.steps:
        yield text("No command can supply the missing checks. Judge it by whom you trust.")
    yield Block("steps", rows=conclusion.steps)
    if any(step.command for step in conclusion.steps):
        yield note("Run the commands inside the run's folder, the one that holds its report.html.")
    yield note(
        "This review does not cover whether the model suits your purpose, how it treats groups of "
        "people, or what it may reveal of its training data."
    )
