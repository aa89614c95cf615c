"""One list of classes from the labels that sites name, of which a few may be lies."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from fedthorn.data.targets import labels
from fedthorn.errors import InputError, printable

Held = frozenset[str]


class Agreement(NamedTuple):
    """`unclear` says, by a site's name, why its labels are not among the classes.

    `settings` are what else follows from the claims, such as the scale of a number.
    """

    classes: labels.Labels
    unclear: dict[str, str]
    notes: list[str]
    settings: Mapping[str, object] = {}


def agreed_labels(own: Sequence[str], claims: Iterable[Iterable[str]]) -> labels.Labels:
    """The server's labels, then the sites' others.

    The limit is on each site's and not on their sum, so that none can push out another's.
    """
    extras = (set(map(labels.tidy, claim)) - set(own) for claim in claims)
    allowed = (extra for extra in extras if len(own) + len(extra) <= labels.MAX_CLASSES)
    return (*own, *labels.in_order(label for extra in allowed for label in extra))


def agreement(own: Sequence[str], claims: Mapping[str, Iterable[str]]) -> Agreement:
    """Sites that write yes and no otherwise share two classes. No minority can stop the run."""
    written = {site: frozenset(map(labels.tidy, claim)) for site, claim in sorted(claims.items())}
    written = {site: claim for site, claim in written.items() if claim}
    held, unclear = _in_one_spelling(own, written)
    sites = Counter(held.values())
    majority = next((claim for claim, count in sites.items() if 2 * count > len(held)), None)
    usual = frozenset(own) or majority
    halves = [claim for claim, count in sites.items() if 2 * count == len(held)]
    if not usual and len(halves) == 2 and _may_translate(*halves):
        first, second = (next(site for site in held if held[site] == half) for half in halves)
        raise InputError(_doubt(second, written[second], f"site {first} has", written[first]))
    unclear |= {site for site, claim in held.items() if usual and _may_translate(claim, usual)}
    classes = agreed_labels(own, (claim for site, claim in held.items() if site not in unclear))
    holders = Counter(label for claim in (own, *held.values()) for label in claim)
    notes = [
        f"Site {site} has only labels that no other site has: {_listed(claim)}."
        for site, claim in held.items()
        if site not in unclear and len(held) > 1 and all(holders[one] == 1 for one in claim)
    ]
    doubts = {site: _doubt(site, written[site], "the run has", classes) for site in sorted(unclear)}
    return Agreement(classes, doubts, notes)


def _in_one_spelling(
    own: Sequence[str], claims: Mapping[str, Held]
) -> tuple[dict[str, Held], set[str]]:
    """Each site's labels, and the sites whose 0 or 1 may or may not be the others' no or yes."""
    said = {site: labels.truths(claim) for site, claim in claims.items()}
    counted = {site for site, claim in claims.items() if claim & {"0", "1"} - said[site].keys()}
    flag_sites = sum(claim == said[site].keys() for site, claim in claims.items())
    are_flags = len(labels.truths(own)) > 1 and not {*own} & {"0", "1"} - labels.truths(own).keys()
    if not (are_flags if own else not counted or 2 * flag_sites > len(claims)):
        said = {site: {k: v for k, v in s.items() if not k.isdecimal()} for site, s in said.items()}
        counted = set()
    uses = Counter(label for truths in said.values() for label in truths)
    uses.update(dict.fromkeys(labels.truths(own), 2 * len(claims) + 1))
    class_of = {**labels.synonyms(uses), **{label: label for label in own}}
    held = {
        site: frozenset(class_of[label] if label in said[site] else label for label in claim)
        for site, claim in claims.items()
    }
    has_words = not all(class_of[label].isdecimal() for label in uses)
    unclear = counted if has_words else set()
    if any(class_of[label] != label for label in uses):
        # A site finds its classes with `labels.among`, which no other's labels may mislead.
        shared = {class_of[label] for label in uses}
        unclear |= {
            site
            for site, claim in held.items()
            if labels.truths(shared | claim).keys() != shared
            or any(map(labels.is_flag, claim - shared))
        }
    return held, unclear


def _may_translate(one: Held, other: Held) -> bool:
    """As ill and well may be 1 and 0. Two sets of numbers are just different classes."""
    are_numbers = all(label.lstrip("-").isdecimal() for label in one | other)
    return len(one) == len(other) > 1 and not one & other and not are_numbers


def _doubt(site: str, own: Collection[str], who: str, theirs: Collection[str]) -> str:
    return (
        f"Site {site} has the labels {_listed(own)}, and {who} {_listed(theirs)}. They may be the "
        f"same classes, so write them alike. {labels.AS_WRITTEN}"
    )


def _listed(names: Collection[str]) -> str:
    return printable(", ".join(f"'{name}'" for name in labels.in_order(names)), 300)
