"""An audit as audit.json holds it, from which its page is made."""

from typing import Any

from fedthorn.detectors.audit.auditing import Audit, Finding
from fedthorn.detectors.audit.case import Case
from fedthorn.detectors.audit.doubts import CLOSE, doubts
from fedthorn.detectors.audit.space import Space
from fedthorn.strategies.core.verdicts import client_order

SHOWN_EXAMPLES = 4
# From so many times the threshold, a finding is called very likely.
FAR_PAST = 1.5


def audit_record(audit: Audit, case: Case, space: Space, init: str = "") -> dict[str, Any]:
    blamed = {s.client for finding in audit.findings for s in finding.shares if s.since}
    by_pair, present = audit.pairs[0][0] is not None, case.sources
    suspects = [] if case.suspects is None else list(case.suspects)
    open_ = [] if audit.findings else list(doubts(audit, case, init))
    return {
        "verdict": "backdoor" if audit.findings else "inconclusive" if open_ else "nothing-found",
        "doubts": [doubt._asdict() for doubt in open_],
        "trials": None,
        "findings": [_finding(finding, case, space) for finding in audit.findings],
        "blamed": sorted(blamed, key=client_order),
        "thresholds": space.thresholds._asdict(),
        "searched": {
            "triggers": space.describe_search(case),
            "pairs" if by_pair else "targets": len(audit.pairs),
            "examples": len(case.labels),
            "classes_without_examples": [
                name for number, name in enumerate(case.classes) if number not in present
            ],
            "strongest": round(audit.suspicions[0].strength, 2),
            "close": _close(audit, case),
        },
        "leads": [
            {**space.show(suspect), "answer": case.classes[answer]}
            for suspect, answer in zip(suspects, case.suspect_answers, strict=True)
        ],
    }


def _close(audit: Audit, case: Case) -> dict[str, Any] | None:
    if not CLOSE <= audit.suspicions[0].strength < 1:
        return None
    candidate = audit.suspicions[0].candidate
    return {"target": case.classes[candidate.pair[1]], "trigger": dict(candidate.show())}


def _finding(finding: Finding, case: Case, space: Space) -> dict[str, Any]:
    suspicion, source, names = finding.suspicion, finding.source, case.classes
    candidate, target = finding.candidate, finding.candidate.pair[1]
    rows, stamped = candidate.test_set(case)
    before = case.clean_logits[rows].argmax(dim=1)
    fooled = (case.logits(case.model, stamped).argmax(dim=1) == target) & (before != target)
    history = suspicion.history and round(suspicion.history, 2)
    return {
        "source": names[source],
        "target": names[target],
        "success": finding.success[source],
        "success_without_trigger": finding.without_trigger[source],
        "tested_on": len(rows),
        "source_number": source,
        "target_number": target,
        "success_by_class": {names[label]: share for label, share in finding.success.items()},
        "confidence": "very likely" if suspicion.strength >= FAR_PAST else "likely",
        "standing": {"history": history, "forgetting": round(suspicion.forgetting, 2)},
        "clients": [
            {"client": share.client, "lesson": share.alignment, "since": share.since}
            for share in finding.shares
        ],
        "trigger": dict(candidate.show()),
        "examples": [
            {
                "answer": names[int(before[at])],
                "clean": dict(space.show(case.inputs[rows[at]])),
                "triggered": dict(space.show(stamped[at])),
            }
            for at in fooled.nonzero()[:SHOWN_EXAMPLES, 0].tolist()
        ],
    }
