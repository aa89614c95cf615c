"""What `deploy status` says: the latest run, and how each site stands in it."""

import time
from collections.abc import Callable, Mapping, Sequence
from itertools import takewhile
from pathlib import Path

from fedthorn.config.client_lists import names_in
from fedthorn.deploy.activity import Activity
from fedthorn.deploy.federation import Federation
from fedthorn.deploy.server import control_of
from fedthorn.errors import InputError, RunError, printable
from fedthorn.reporting.run_facts import COUNTED, EXCLUDED
from fedthorn.reporting.run_sentences import checks_that_ran
from fedthorn.runs.figures import FIGURE_NAMES, headline, shown
from fedthorn.runs.folder import REPORT, RunFolder
from fedthorn.runs.formats import Record


def status_lines(federation: Federation) -> list[str]:
    with control_of(federation) as link:
        connected, registry = link.statuses(), federation.registry()
        if connected.keys() != registry.active.keys():
            raise RunError("The server has not yet caught up with the list of sites.")
        states = {name: connected.get(name, "revoked") for name in registry.sites}
        return describe(federation, states, link.is_running)


def describe(
    federation: Federation, states: Mapping[str, str], is_running: Callable[[int], bool]
) -> list[str]:
    """A run that cannot be read is no fault of the server's, so it is no error."""
    records: Sequence[Record] = ()
    lines, without = ["No run has been started."], []
    try:
        if activity := Activity.read(federation):
            folder = RunFolder(Path(activity.folder))
            records, without = folder.records(), names_in(folder.config().without)
            lines = _run_lines(folder, activity, records, is_running(activity.flower_run))
    except InputError as error:
        lines = [f"Cannot read the latest run: {error}"]
    for site, state in states.items():
        lines += _site_lines(site, state, records)
        lines += ["  Left out by the run's setting `without`"] * (site in without)
    return lines


def _run_lines(
    folder: RunFolder, activity: Activity, records: Sequence[Record], is_running: bool
) -> list[str]:
    summary, done, planned = folder.summary(), len(records), folder.settings()["rounds"]
    if summary["status"] == "completed":
        state = f"has finished its {_rounds(done)}."
    elif summary["status"] == "failed":
        state = f"failed after {_rounds(done)}. {printable(summary['error'], 500)}"
    elif is_running:
        state = f"is in round {done + 1} of {planned}."
        if done == planned:
            state = f"has trained its {_rounds(done)}, and asks each site for its figures."
        if activity.awaited:
            waited = _duration(time.time() - activity.since)
            state += f" It has waited {waited} for {', '.join(activity.awaited)}."
    else:
        state = f"was stopped after {done} of {_rounds(planned)}. --resume continues it."
    lines = [f"The run in {folder.path} {state}"]
    if records:
        if key := headline(last := records[-1]):
            name = FIGURE_NAMES[key].capitalize()
            lines.append(f"  {name} after round {done}: {shown(key, last[key])}")
        notes = [checks_that_ran(folder.settings(), records), *records[-1]["notes"]]
        lines += [f"  {printable(note, 500)}" for note in notes]
    if (folder.path / REPORT).exists():
        lines.append(f"  Report: {folder.path / REPORT}")
    return lines


def _site_lines(site: str, state: str, records: Sequence[Record]) -> list[str]:
    head = f"{site}: {'has not connected yet' if state == 'registered' else state}"
    turns = [(r["round"], c) for r in records for c in r["clients"] if c["client"] == site]
    if not turns:
        return [head]
    number, verdict = turns[-1]
    if verdict["status"] in COUNTED:
        return [f"{head}, {verdict['status']} in round {number}"]
    lines = [f"{head}, {verdict['status']} in round {number}: {printable(verdict['reason'], 300)}"]
    streak = list(takewhile(lambda turn: turn[1]["status"] in EXCLUDED, reversed(turns)))
    if not streak:
        return lines
    first = streak[-1][0]
    seconds = sum(record["seconds"] for record in records[first - 1 :])
    lines.append(
        f"  Left out since round {first}: {len(streak)} turn{'s' * (len(streak) != 1)} in a row, "
        f"over {_duration(seconds)} of the run"
    )
    return lines


def _rounds(count: int) -> str:
    return f"{count} round{'s' * (count != 1)}"


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{max(0, seconds):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
