"""What is known of one run. Its report and its model card are both worded from this."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import cached_property
from typing import Self

from fedthorn.errors import InputError, printable
from fedthorn.reporting.cautions import listed
from fedthorn.runs import migrations
from fedthorn.runs.audits import handed_on, read_audit
from fedthorn.runs.figures import summarise
from fedthorn.runs.folder import AUDIT, MODEL, MODEL_HALVES, SAVED_MODEL, RunFolder
from fedthorn.runs.formats import DamagedError, Record, file_checksum
from fedthorn.runs.local_paths import LocalPaths
from fedthorn.runs.opinions import SECOND_OPINION, UNCHECKED, without_opinion

COUNTED, EXCLUDED = ("accepted", "pardoned", "aggregated"), ("rejected", "invalid", "no-reply")


@dataclass
class Participation:
    """One client's rounds by status, and the latest round and reason of each way of exclusion."""

    rounds: dict[str, list[int]] = field(default_factory=lambda: defaultdict(list))
    reasons: dict[str, tuple[int, str]] = field(default_factory=dict)

    def among(self, statuses: Sequence[str]) -> list[int]:
        return sorted(round_ for status in statuses for round_ in self.rounds.get(status, ()))

    @property
    def turns(self) -> int:
        return sum(map(len, self.rounds.values()))


@dataclass(frozen=True)
class RunFacts:
    """`settings` name no path. Any other text still may, until `paths` has hidden it."""

    folder: RunFolder
    summary: Record
    settings: Record
    records: Sequence[Record]
    paths: LocalPaths
    damage: Sequence[DamagedError] = ()

    @classmethod
    def of(cls, folder: RunFolder, damage: Sequence[DamagedError] = ()) -> Self:
        paths = LocalPaths([settings := folder.settings()], folder.path)
        records = folder.records(brief=True)
        summary = folder.summary() | summarise(records)
        return cls(folder, summary, paths.shown(settings), records, paths, damage)

    def unchecked(self, reason: str) -> Self:
        """The same run, for a use of its model that goes without the second opinion."""
        told = {UNCHECKED: {"reason": reason, "failed": False}}
        return replace(self, summary=without_opinion(self.summary) | told)

    @property
    def is_own_app(self) -> bool:
        return bool(self.summary.get("own_app"))

    @property
    def is_deployed(self) -> bool:
        """A run that failed before it met its sites has not yet recorded that."""
        at_sites = self.settings.get("dataset", "").startswith("site-")
        return bool(self.summary.get("deployed") or self.summary.get("superlink") or at_sites)

    @property
    def party(self) -> str:
        """Made-up shares of a dataset are not called sites."""
        return "site" if self.is_deployed or self.summary.get("client_names") else "client"

    @property
    def kind(self) -> str:
        """Of its data, as `Task.name` has it. Unknown until the data is read, and in an own app."""
        entry = self.summary.get(SAVED_MODEL)
        if not entry and self.records and not self.is_own_app:
            entry = migrations.model_entry(self.settings)
        return str(entry["reads"]).removeprefix("site-") if entry else ""

    @property
    def target(self) -> str:
        return str(self.summary.get("target", "response" if self.kind == "prompts" else "class"))

    @property
    def opinion(self) -> Record:
        return self.summary.get(SECOND_OPINION) or {}

    @cached_property
    def checksums(self) -> Mapping[str, str]:
        """Of each file of the weights, as the run wrote it. Format 1 kept none."""
        written, names = self.summary["checksums"], (MODEL, *MODEL_HALVES)
        if not self.records:
            return {}
        if known := {name: written[name] for name in names if name in written}:
            return known
        path = self.folder.path / MODEL
        return {MODEL: file_checksum(path)} if path.is_file() else {}

    @property
    def short_checksum(self) -> str:
        """It goes into commands and styles, and a folder may be a stranger's."""
        return re.sub(r"[^0-9a-f]", "", next(reversed([*self.checksums.values()]), ""))[:12]

    @cached_property
    def stored_audit(self) -> Record | InputError | None:
        """The one in the run's folder, for whichever weights it was made; or why it is unread."""
        try:
            path = self.folder.path
            return handed_on(read_audit(path)) if (path / AUDIT).exists() else None
        except InputError as error:
            return error

    @property
    def audit(self) -> Record | None:
        """That of these very weights. Earlier releases told them apart by their round."""
        if not isinstance(audit := self.stored_audit, dict):
            return None
        if model := audit["run"].get("model"):
            return audit if model == list(self.checksums.values()) else None
        return audit if audit["run"]["rounds"] == len(self.records) else None

    @property
    def date(self) -> str:
        """That of the latest fact, so that writing a page again does not make it look newer."""
        dates = [self.summary.get("ended"), (self.audit or {}).get("run", {}).get("date")]
        return day(max(filter(None, dates), default=datetime.now(UTC).isoformat()))

    @cached_property
    def clients(self) -> Mapping[str, Participation]:
        found: dict[str, Participation] = defaultdict(Participation)
        for record in self.records:
            for turn in record["clients"]:
                own, status = found[turn["client"]], turn["status"]
                own.rounds[status].append(record["round"])
                if status in EXCLUDED and (reason := turn.get("reason")):
                    own.reasons[status] = record["round"], reason
        return dict(
            sorted(found.items(), key=lambda item: item[0].casefold().zfill(20 * item[0].isdigit()))
        )

    @property
    def attackers(self) -> list[str]:
        return attackers_in(self.summary, self.records)

    def name(self, client: str) -> str:
        """Runs that split by rows recorded their sites by number, and their notes use that."""
        names = self.summary.get("client_names", {}) if self.settings.get("split") == "rows" else {}
        return printable(f"{names[client]} (client {client})" if client in names else client, 100)

    def names(self, clients: Sequence[str], most: int = 5) -> str:
        """For a sentence, in which a bare number would not read as a name."""
        names = [self.name(client) for client in clients]
        lead = f"{self.party}{'s' * (len(names) > 1)} " if names and names[0].isdigit() else ""
        return lead + listed(names, most)


def attackers_in(summary: Record, records: Sequence[Record]) -> list[str]:
    """A simulation's attackers, but for those whose every turn a rollback has undone."""
    attackers = summary.get("attackers", [])
    if "rollback" not in summary and not summary.get("settings", {}).get("without"):
        return list(attackers)
    present = {turn["client"] for record in records for turn in record["clients"]}
    return [client for client in attackers if client in present]


def day(moment: str) -> str:
    date = datetime.fromisoformat(moment)
    return f"{date.day} {date:%B %Y}"
