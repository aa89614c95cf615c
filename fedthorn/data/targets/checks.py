"""Whether the labels of a user's data are classes at all, and not measurements or people."""

import re
from collections import Counter
from collections.abc import Mapping

import numpy as np

from fedthorn.data import personal
from fedthorn.data.targets import labels
from fedthorn.errors import InputError, UnusableDataError

PEOPLE = "labels that look like people's names, addresses or ids"
OTHER_TARGETS = " For a number, set target=number, and for several labels, target=labels."
_NUMBER = re.compile(r"[$€£]? ?(-?(?:\d{1,30}(?:\.\d*)?|\.\d+)(?:e[+-]?\d\d?)?) ?[%$€£]?")
# Up to so many different numbers, such as grades or half stars, are classes.
_MOST_GRADES, _MOST_FRACTIONS = 20, 12
ROWS_OF_A_PERSON, _MANY_NAMES = 12, 50


def check_classes(where: str, uses: Mapping[str, int]) -> None:
    """`uses` counts the rows of each tidy label. A site gives no `where`: the server is told."""
    check_not_people(where, uses)
    check_not_measured(where, uses)
    if _are_joined(uses):
        raise not_classes(where, "labels that look like several in one cell", "labels")


def check_not_people(where: str, uses: Mapping[str, int]) -> None:
    if any(map(personal.is_identifier, uses)):
        raise not_classes(where, PEOPLE)


def check_not_measured(where: str, uses: Mapping[str, int]) -> None:
    if _are_measurements(uses):
        raise not_classes(where, "labels that look like measurements", "number")


def not_classes(where: str, what: str, target: str = "") -> InputError:
    """It quotes no label. They may be meant as another `target`."""
    kind = InputError if where else UnusableDataError
    advice = f"To learn them as such, set target={target}." if target else "It must hold classes."
    return kind(
        f"{where or 'This site'} has {what}. Is label-column right? {advice} {labels.AS_WRITTEN}"
    )


def merge_synonyms(where: str, found: labels.Numbered) -> labels.Numbered:
    class_of = labels.merged(where, found.uses())
    if len(set(class_of.values())) == len(found.names):
        return found
    fewer = labels.number([class_of[label] for label in found.names], found.spellings)
    return fewer._replace(numbers=fewer.numbers[found.numbers])


def are_names(uses: Mapping[str, int]) -> bool:
    """Whether each has about as many rows as a person, and they are many or look like names."""
    if np.median([*uses.values()]) > ROWS_OF_A_PERSON:
        return False
    if personal.look_personal(uses):
        return len(uses) >= 4
    are_codes = all(map(_NUMBER.fullmatch, uses)) or personal.look_like_diagnoses(uses)
    return len(uses) >= _MANY_NAMES and not are_codes


def _are_joined(names: Mapping[str, int]) -> bool:
    """One class's name may hold a semicolon or a comma too, but its parts are then its own."""
    if any("|" in name or re.fullmatch(r"\[(['\"].*['\"])?\]", name) for name in names):
        return True
    by_semicolon = Counter(part.strip() for name in names for part in {*name.split(";")})
    lists = [{part.strip() for part in name.split(",")} for name in names if "," in name]
    return (any(";" in name for name in names) and max(by_semicolon.values()) > 1) or any(
        parts <= names.keys() and not all(map(str.isdecimal, parts)) for parts in lists
    )


def _are_measurements(uses: Mapping[str, int]) -> bool:
    """Codes are each well filled, and one says nothing of how common the next is."""
    rows = Counter[float]()
    for label, count in uses.items():
        text = label.replace(",", "") if "." in label else label.replace(",", ".")
        if match := _NUMBER.fullmatch(text):
            rows[float(match[1])] += count
    if not rows or rows.total() < 0.8 * sum(uses.values()):
        return False
    values, counts = np.array(sorted(rows.items())).T
    is_whole = not (values % 1).any()
    if len(values) <= (_MOST_GRADES if is_whole else _MOST_FRACTIONS):
        return False
    is_numbering = is_whole and values[0] >= 0 and values[-1] <= 1.1 * len(values)
    if 2 * counts[counts < personal.FEWEST].sum() > counts.sum() and not is_numbering:
        return True
    heights, is_uneven = np.log(counts) - np.log(counts).mean(), counts.max() > 3 * counts.min()
    if is_uneven and heights[1:] @ heights[:-1] > 0.55 * (heights @ heights):
        return True
    values = values[1:]  # the lowest may be a 0 that stands for a gap
    filled = len(values) * np.diff(values).min() / (values[-1] - values[0])
    if not is_whole:
        return bool(filled > (0.3 if is_uneven else 0.8))
    # Classes are numbered from 0 or 1, or in hundreds. Ages and heights begin anywhere.
    is_scale = filled > 0.4 if is_uneven else filled > 0.8 and len(values) > 2 * _MOST_GRADES
    return bool(is_scale and (values[0] % 100 if len(values) <= 100 else values[0]) >= 10)
