"""Which of a file's inputs an audit takes as suspects."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import chain
from pathlib import Path

import torch
from torch import Tensor

from fedthorn.config.schema import Config
from fedthorn.detectors.audit.case import Case
from fedthorn.errors import InputError
from fedthorn.inference.predictor import Predictor

MOST_SUSPECTS = 8
_ENOUGH_OVERRULED = 400
_KEYS = {"suspect-column": "text-column", "suspect-encoding": "encoding"}


@torch.no_grad()
def suspects_at(path: Path, run: Predictor, given: Mapping[str, str]) -> Tensor:
    """A few inputs are all taken. Of more, those that the run's second opinion overrules."""
    if not path.exists():
        raise InputError(f"The suspicious input {path.absolute()} does not exist.")
    if _holds_answers(path):
        raise InputError(
            f"{path} holds the answers of `fedthorn predict`, but not their inputs. Give the "
            "inputs as suspect=, and the audit takes those that were overruled."
        )
    settings = {_KEYS[key]: given[key] for key in given.keys() & _KEYS}
    config = Config.checked(run.task.config.to_dict() | settings)
    batches = (batch for _, batch in run.encoded(path, config))
    first: list[Tensor] = []
    while sum(map(len, first)) <= MOST_SUSPECTS and (batch := next(batches, None)) is not None:
        first.append(batch)
    if sum(map(len, first)) <= MOST_SUSPECTS or not run.check:
        return few(torch.cat(first or [torch.empty(0)]))
    found: list[Tensor] = []
    for batch in chain(first, batches):
        found.append(batch[run.check.answers(run.learner.forward(batch), batch).overruled])
        if sum(map(len, found)) >= _ENOUGH_OVERRULED:
            break
    if not len(overruled := torch.cat(found)[:_ENOUGH_OVERRULED]):
        raise InputError(
            f"The second opinion overrules none of the inputs in {path}. Choose up to "
            f"{MOST_SUSPECTS} of them yourself."
        )
    return overruled


def with_suspects(case: Case, suspects: Tensor, most: int = MOST_SUSPECTS) -> Case:
    """Or with the likeliest of them. A backdoor gives many inputs one answer, and is sure of it."""
    if len(suspects) > most:
        with case.running():
            doubted, answers = case.doubted_answers(suspects)
        rows = answers == answers.cpu().mode().values.item()
        suspects = suspects[rows][doubted[rows].argsort(descending=True, stable=True)[:most]]
    return replace(case, suspects=suspects)


def few(suspects: Tensor) -> Tensor:
    if not 0 < len(suspects) <= MOST_SUSPECTS:
        count = f"more than {MOST_SUSPECTS}" if len(suspects) else "none"
        raise InputError(f"Give from 1 to {MOST_SUSPECTS} suspicious inputs, not {count}.")
    return suspects


def _holds_answers(path: Path) -> bool:
    """Whether `fedthorn predict` wrote it."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        header = set(file.readline(10_000).strip().split(b","))
    return b"overruled" in header and not header.isdisjoint({b"confidence", b"value"})
