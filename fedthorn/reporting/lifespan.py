"""How long a backdoor lasts once its attackers have stopped."""

from collections.abc import Collection, Sequence
from itertools import takewhile

from fedthorn.runs.formats import Record

WORKING_BACKDOOR = 0.5


def lifespan(records: Sequence[Record], attackers: Collection[str], end: int | None) -> Record:
    """The rounds after the last attack for which success stayed at or above a half.

    Nothing, unless the attack stopped before the run did. `end` is the round set for that.
    """
    last = max((r["round"] for r in records if r.get("attackers")), default=end)
    measured = [
        r for r in records if r["round"] >= (last or 1) and r.get("attack_success") is not None
    ]
    if last is None or not measured:
        return {}
    # Attackers who are merely not sampled in the last rounds have not stopped.
    since = (client["client"] for r in records[last:] for client in r["clients"])
    if not (end and end < len(records)) and set(attackers).isdisjoint(since):
        return {}
    alive = list(takewhile(lambda r: r["attack_success"] >= WORKING_BACKDOOR, measured))
    return {
        "attack_success_at_stop": measured[0]["attack_success"],
        "lifespan": alive[-1]["round"] - last if alive else 0,
        "outlived_run": len(alive) == len(measured),
    }
