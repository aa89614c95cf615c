"""What the operator must be told: when a check cannot run, and when a site stays out."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import compress

from fedthorn.strategies.core import Updates
from fedthorn.strategies.exemptions import Exemptions
from fedthorn.strategies.numerics.arrays import Mask, Vector

TURNS_OUT = 3
_GAP, _VOUCH = "Not every check could run: client", "name it in the setting vouch."


def gaps(
    ids: Sequence[str], shares: Vector, sites: Exemptions, excused: Mask
) -> Iterator[tuple[str, str]]:
    """Each way in which an attacker could have got through, with a key that names it."""
    for client, share in compress(zip(ids, shares, strict=True), sites.large & ~sites.vouched):
        if 2 * share > 1:
            yield (
                f"large/{client}",
                f"{_GAP} {client} has {share:.0%} of the weight, so nobody can outvote it. "
                f"If you trust it, {_VOUCH} If not, give it a size in sizes.",
            )
    for client, why in compress(zip(ids, sites.reasons, strict=True), excused & ~sites.vouched):
        yield (
            f"sole-holder/{client}",
            f"{_GAP} {client} has updates that stand out, and was kept since {why}. That may "
            f"explain them, or hide an attack. If you trust it, {_VOUCH}",
        )


def staying_out(
    updates: Updates, is_out: Mask, past: Mapping[str, int]
) -> tuple[list[str], dict[str, int]]:
    """A note on those whose turns out have just added up, and everyone's new count of them."""
    turns = dict(past)
    for client, out in zip(updates.ids, is_out.tolist(), strict=True):
        turns[client] = out * (past.get(client, 0) + 1)
    due = [turns[client] == TURNS_OUT for client in updates.ids]
    if not (names := ", ".join(compress(updates.ids, due))):
        return [], turns
    who = f"Client {names} has" if sum(due) == 1 else f"Clients {names} have"
    note = (
        f"{who} been left out for {TURNS_OUT} turns in a row, which costs the model "
        f"{updates.shares()[due].sum():.0%} of the round's examples. Unusual data can cause that "
        f"as well as an attack. If you know a client to be honest, {_VOUCH}"
    )
    return [note], turns
