"""Gathering what each part of a pipeline says into the round's report."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from fedthorn.errors import RunError
from fedthorn.strategies.core.validation import Intake, finite_number
from fedthorn.strategies.core.verdicts import GateReport, RoundReport, Status, Verdict, client_order


class Ledger:
    def __init__(self, number: int, intake: Intake) -> None:
        self.number, self.intake = number, intake
        self.notes: list[str] = []
        self.gate: GateReport | None = None
        self.knowledge: str | None = None
        self.mixed = False
        self._verdicts: dict[str, list[Verdict]] = defaultdict(list)
        self._remarks: dict[str, list[str]] = defaultdict(list)
        self._metrics: dict[str, float] = {}
        self._protections: set[bool] = set()
        self._shortfall = ""

    def judge(
        self, part: object, ids: Sequence[str], verdicts: Sequence[Verdict], *, aside: bool = False
    ) -> None:
        """With `aside`, a verdict that judges nobody is only a remark, and goes last."""
        if len(verdicts) != len(ids):
            raise RunError(f"{type(part).__name__} must give one verdict for each update, or none.")
        for client, verdict in () if self.mixed else zip(ids, verdicts, strict=True):
            if aside and verdict.status == Status.AGGREGATED:
                self._remarks[client].append(verdict.reason)
            else:
                self._verdicts[client].append(verdict)

    def mix(self, ids: Sequence[str]) -> None:
        """From here on, a row is no longer one client's."""
        mixed = Verdict(Status.AGGREGATED, "mixed with other clients' updates")
        self.judge(self, ids, [mixed] * len(ids))
        self.mixed = True

    def add(
        self, metrics: Mapping[str, float], notes: Iterable[str], protected: bool | None
    ) -> None:
        self._metrics |= {k: n for k, v in metrics.items() if (n := finite_number(v)) is not None}
        self.notes += notes
        if protected is not None:
            self._protections.add(bool(protected))

    def outvote(self, enough: bool, otherwise: str) -> None:
        """Whether the rule had enough replies to protect the round."""
        if enough:
            self._protections.add(True)
        else:
            self._shortfall = f"This round was unprotected: {otherwise}."

    @property
    def counted(self) -> list[str]:
        return [client for client in self.intake.updates.ids if self._status(client).counted]

    def report(self, *, updated: bool) -> RoundReport:
        protected = self._protections == {True}
        notes = [self._shortfall] if self._shortfall and not protected else []
        verdicts = map(self._verdict, self.intake.updates.ids)
        return self._report(verdicts, updated, protected, [*notes, *self.notes])

    def kept(self, why: str) -> RoundReport:
        """The report of a round that came to nothing."""
        verdicts = (
            Verdict(Status.REJECTED, f"not used: {why}", client=client)
            if self._status(client).counted
            else self._verdict(client)
            for client in self.intake.updates.ids
        )
        protected = bool(self.gate and self.gate.alarm) and self._protections == {True}
        return self._report(
            verdicts, False, protected, [f"The model was kept: {why}.", *self.notes]
        )

    def _report(
        self, verdicts: Iterable[Verdict], updated: bool, protected: bool, notes: list[str]
    ) -> RoundReport:
        clients = sorted([*verdicts, *self.intake.refused], key=lambda v: client_order(v.client))
        return RoundReport(
            self.number,
            tuple(clients),
            updated,
            protected,
            tuple(notes),
            self._metrics,
            self.gate,
            self.knowledge,
        )

    def _judgement(self, client: str) -> Verdict | None:
        """The last verdict that judged the client."""
        judged = [v for v in self._verdicts[client] if v.status != Status.AGGREGATED]
        return judged[-1] if judged else None

    def _status(self, client: str) -> Status:
        judgement = self._judgement(client)
        return Status(judgement.status) if judgement else Status.AGGREGATED

    def _verdict(self, client: str) -> Verdict:
        said = self._verdicts[client]
        deciding = self._judgement(client) or said[-1]
        status = Status(deciding.status)
        reasons = [verdict.reason for verdict in said] if status.counted else [deciding.reason]
        reason = "; ".join(filter(None, [*reasons, *self._remarks[client]]))
        score, weight = finite_number(deciding.score), finite_number(said[-1].weight)
        return Verdict(status, reason, score, weight, client)
