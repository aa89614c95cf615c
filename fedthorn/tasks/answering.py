"""The part of an exported predict.py that is the same for every kind of data."""

import json
import os
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch


class Answering:
    """The `model` reads a shell's arguments with `given`, and scores inputs with `outputs`."""

    def __init__(self, folder: Path, model: Any, decode: Callable[..., Any]) -> None:
        self._model, self._classes = model, json.loads((folder / "classes.json").read_bytes())
        self._decode = partial(decode, **json.loads((folder / "answers.json").read_bytes()))

    def predict(self, *inputs: Any, **options: Any) -> list[Any]:
        """The label of each input, or its value."""
        return next(iter(self.predict_columns(*inputs, **options).values()))

    @torch.no_grad()
    def predict_columns(self, *inputs: Any, **options: Any) -> dict[str, list[Any]]:
        """Each input's "label" and "confidence", or its "value"; and if checked, "overruled"."""
        columns: dict[str, list[Any]] = self._decode(
            torch.zeros(0, len(self._classes)), self._classes
        )
        batches: Iterator[Any] = self._model.outputs(*inputs, **options)
        if self._model.checked:
            columns["overruled"] = []
        for scores in batches:
            if self._model.checked:
                scores, overruled = scores
                columns["overruled"] += overruled.tolist()
            for name, values in self._decode(scores, self._classes).items():
                columns[name] += values
        return columns

    def main(self, arguments: list[str], usage: str) -> None:
        marks = self._model.checked and "--overruled" in arguments
        if not (given := self._model.given([w for w in arguments if w != "--overruled"])):
            sys.exit(usage)
        try:
            columns = self.predict_columns(*given)
        except (OSError, ValueError) as error:
            sys.exit(str(error))
        lines, overruled = next(iter(columns.values())), columns.get("overruled", [])
        if marks:
            lines = [f"{a}\t{json.dumps(b)}" for a, b in zip(lines, overruled, strict=True)]
        elif any(overruled):
            print(f"Overruled: {sum(overruled):,}. --overruled marks them.", file=sys.stderr)
        try:
            print(*lines, sep="\n", flush=True)
        except BrokenPipeError:  # the reader stopped early, as head does, and Python flushes again
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
