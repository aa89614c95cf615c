"""Which of a file's inputs an audit takes as suspects."""

from collections.abc import Mapping
from itertools import chain
from pathlib import Path

import torch
from torch import Tensor

from fedthorn.config.schema import Config
from fedthorn.errors import InputError
from fedthorn.inference.predictor import Predictor

MOST_SUSPECTS = 8
_ENOUGH_OVERRULED = 1000
_KEYS = {"suspect-column": "text-column", "suspect-encoding": "encoding"}


@torch.no_grad()
def suspects_at(path: Path, run: Predictor, given: Mapping[str, str]) -> Tensor:
    """A few inputs are all taken. Of more, the run's second opinion picks some that it overrules.

    A backdoor gives many inputs one label, and is sure of it.
    """
    if not path.exists():
        raise InputError(f"The suspicious input {path.absolute()} does not exist.")
    settings = {_KEYS[key]: given[key] for key in given.keys() & _KEYS}
    config = Config.checked(run.task.config.to_dict() | settings)
    batches = (batch for _, batch in run.encoded(path, config))
    first: list[Tensor] = []
    while sum(map(len, first)) <= MOST_SUSPECTS and (batch := next(batches, None)) is not None:
        first.append(batch)
    if sum(map(len, first)) <= MOST_SUSPECTS or not run.check:
        return few(torch.cat(first or [torch.empty(0)]))
    found: list[tuple[Tensor, Tensor, Tensor]] = []
    for batch in chain(first, batches):
        answers = run.check.answers(logits := run.learner.forward(batch), batch)
        (best, own), rows = logits.max(dim=1), answers.overruled
        found.append((batch[rows], own[rows], (best - answers.scores.amax(dim=1))[rows]))
        if sum(len(part[0]) for part in found) >= _ENOUGH_OVERRULED:
            break
    inputs, labels, leads = map(torch.cat, zip(*found, strict=True))
    if not len(inputs):
        raise InputError(
            f"The second opinion overrules none of the inputs in {path}. Choose up to "
            f"{MOST_SUSPECTS} of them yourself."
        )
    rows = labels == labels.cpu().mode().values.item()
    return inputs[rows][leads[rows].argsort(descending=True, stable=True)[:MOST_SUSPECTS]]


def few(suspects: Tensor) -> Tensor:
    if not 0 < len(suspects) <= MOST_SUSPECTS:
        count = f"more than {MOST_SUSPECTS}" if len(suspects) else "none"
        raise InputError(f"Give from 1 to {MOST_SUSPECTS} suspicious inputs, not {count}.")
    return suspects
