"""One spelling and one order for class labels, wherever they come from."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedthorn.config.positions import Position
from fedthorn.errors import InputError, escaped, printable

Labels = tuple[str, ...]

MAX_CLASSES = 1000
_WHOLE_NUMBER = re.compile(r"[+-]?\d{1,15}([.,]0*)?")
# "1,000" and "1.000" are one in some countries and a thousand in others, so they stay as written.
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}([.,]\d{3}){1,4}")
# The ways to write no and yes. Their order breaks ties.
_PAIRS = (("no", "yes"), ("false", "true"), ("0", "1"), ("n", "y"), ("f", "t"))
_TRUTH = {word: bool(truth) for pair in _PAIRS for truth, word in enumerate(pair)}
_PLAIN_WORDS = {*_PAIRS[0], *_PAIRS[1]}
# A list of labels in one cell, as JSON or Python writes it.
LISTED = re.compile(r"\[.*\]|\{.*\}|\(.*,.*\)", re.DOTALL)
AS_WRITTEN = "If each label is a class of its own, set labels-as-written=true."


class Numbered(NamedTuple):
    """Each row's number is a position in the tidy `names`, and in their `spellings` in the data."""

    numbers: NDArray[np.int64]
    names: Labels
    spellings: Labels

    def uses(self) -> dict[str, int]:
        counts = np.bincount(self.numbers, minlength=len(self.names))
        return dict(zip(self.names, counts.tolist(), strict=True))


def number(labels: Sequence[str], written: Iterable[str] | Mapping[str, int]) -> Numbered:
    """From each row's tidy label, and the labels as the data writes them."""
    names = in_order(labels)
    position = {name: at for at, name in enumerate(names)}
    numbers = np.array([position[label] for label in labels], np.int64)
    return Numbered(numbers, names, as_written(names, written))


def exact(label: object) -> str:
    """The label as it was written, in a form that cannot steer a terminal."""
    return escaped(unicodedata.normalize("NFC", " ".join(str(label).split())))


def tidy(label: object) -> str:
    """Letter case, spacing and "1.0" for "1" make no difference."""
    text = unicodedata.normalize("NFKC", exact(label).casefold())
    if re.fullmatch(r"-?\d(\.\d+)?e\+0\d", text) and float(text).is_integer():  # as NumPy saves
        return str(int(float(text)))
    if _WHOLE_NUMBER.fullmatch(text) and not _THOUSANDS.fullmatch(text):
        return str(int(re.split("[.,]", text)[0]))
    return text


def sort_key(cells: Iterable[object]) -> str:
    """For a row's cells of labels, of any target. For one class, it is the tidy label."""
    return "\n".join(map(tidy, cells))


def as_written(classes: Sequence[str], written: Iterable[str] | Mapping[str, int]) -> Labels:
    """Each class in its commonest spelling, so that predictions compare equal to users' labels."""
    uses = Counter[str]()
    for label, count in Counter(written).items():
        uses[exact(label)] += count
    ranked = sorted(uses, key=lambda label: (uses[label], label))
    is_tidied = all(label == tidy(label) for label in classes)  # else A and a are two classes
    commonest = {tidy(label): label for label in ranked if is_tidied}
    return tuple(commonest.get(label, label) for label in classes)


def is_flag(label: str) -> bool:
    """Whether this tidy label may say yes or no, which depends on the others."""
    return label in _TRUTH


def truths(classes: Iterable[str]) -> dict[str, bool]:
    """Which of these tidy labels say yes or no. Among other numbers or letters, 1 and y do not."""
    found = set(classes)
    others, meant = found - _TRUTH.keys(), set(_PLAIN_WORDS)
    if not any(map(_WHOLE_NUMBER.fullmatch, others)):
        meant |= {"0", "1"}
    if not others and (len(found) == 1 or len({_TRUTH[label] for label in found}) == 2):
        meant |= found
    return {label: _TRUTH[label] for label in found & meant}


def synonyms(uses: Mapping[str, int]) -> dict[str, str]:
    """Each tidy label's class: True, 1 and yes are one, under the commonest of those spellings."""
    said = truths(uses)
    pairs = sorted(_PAIRS, key=lambda pair: -sum(uses[word] for word in pair if word in said))
    return {
        label: next(p[said[label]] for p in pairs if p[said[label]] in said)
        if label in said
        else label
        for label in uses
    }


def among(own: Iterable[str], classes: Sequence[str]) -> dict[str, int]:
    """The position in `classes` of each of these tidy labels that has one."""
    numbers = {tidy(label): at for at, label in enumerate(classes)}
    by_truth = {truth: numbers[label] for label, truth in sorted(truths(numbers).items())}
    own = set(own)
    found = {label: by_truth[truth] for label, truth in truths(own).items() if truth in by_truth}
    return found | {label: numbers[label] for label in own & numbers.keys()}


def merged(where: str, uses: Mapping[str, int]) -> dict[str, str]:
    """The `synonyms` in one file or folder, unless it is unclear which numbers mean yes and no."""
    numbers = uses.keys() - _PLAIN_WORDS
    has_both = len({_TRUTH[word] for word in uses.keys() & _PLAIN_WORDS}) == 2
    if has_both and len(numbers) > 1 and {"0", "1"} != numbers <= {"-1", "0", "1", "2"}:
        raise InputError(
            f"{where} has the labels {', '.join(in_order(uses))}, and it is unclear which number "
            f"means yes. Write one class in one way. {AS_WRITTEN}"
        )
    return synonyms(uses)


def in_order(labels: Iterable[str]) -> tuple[str, ...]:
    ordered = sorted(set(labels))
    if all(re.fullmatch(r"-?\d{1,15}|-?[1-9]\d{0,2}([.,]000)+", label) for label in ordered):
        ordered.sort(key=lambda label: int(re.sub("[.,]", "", label)))
    return tuple(ordered)


def check_unambiguous(where: str, spellings: Iterable[object]) -> None:
    """Refuse two numbers that may be one label or two: 1 and 1.000, 1000 and 1,000, 1 and 01."""
    readings = defaultdict[str, set[str]](set)
    for text in set(map(exact, spellings)):
        if _THOUSANDS.fullmatch(text):
            readings[tidy(re.sub("[.,]", "", text))].add(text)
            if text.count(".") == 1 and text.endswith(".000"):
                readings[tidy(text[:-4])].add(text)
        elif _WHOLE_NUMBER.fullmatch(text):
            readings[tidy(text)].add(text if re.match(r"0\d", text) else tidy(text))
    for texts in sorted(map(sorted, readings.values())):
        if len(texts) > 1:
            raise InputError(
                f"{where} has the labels '{texts[0]}' and '{texts[1]}', which may be one class or "
                "two. Write one class in one way, and numbers without separators for thousands."
            )


def check_shareable(where: str, classes: Iterable[str]) -> None:
    """Sites match their labels whatever the letter case, so none may rest on it."""
    first: dict[str, str] = {}
    for label in classes:
        if (twin := first.setdefault(tidy(label), label)) != label:
            raise InputError(
                f"{where} has the classes '{twin}' and '{label}', which a deployment's sites "
                "cannot tell apart. Give them names that differ in more than case or zeros."
            )


def class_number(key: str, value: object, classes: Sequence[str]) -> int:
    """The class that a setting names. A label wins over a position, unless it is a `Position`."""
    if not isinstance(value, Position):
        for spell in (exact, tidy):
            matches = [at for at, label in enumerate(classes) if spell(label) == spell(value)]
            if len(matches) == 1:
                return matches[0]
        if not tidy(value).isdecimal() and (found := among([tidy(value)], classes)):
            return found[tidy(value)]
    text = str(value).strip()
    if re.fullmatch(r"\d{1,4}", text) and int(text) < len(classes):
        return int(text)
    numbered = (name if name == str(at) else f"{at} ({name})" for at, name in enumerate(classes))
    raise InputError(
        f"The data has no {key} '{printable(value)}'. Its classes run from 0 to "
        f"{len(classes) - 1}: {printable(', '.join(list(numbered)[:20]), 1000)}."
    )
