"""The built-in trusted model for a user's arrays, tensors and DataFrames."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas
from numpy.typing import NDArray
from torch import nn

from fedthorn.detectors.second_opinion.features import Columns, Edges, Embeddings, Features
from fedthorn.detectors.second_opinion.folds import Trial
from fedthorn.detectors.second_opinion.own_models import OwnModule, Scorer, as_numbers, refused
from fedthorn.detectors.second_opinion.own_targets import OwnTarget
from fedthorn.detectors.second_opinion.trusted import fit_trusted, outputs_of
from fedthorn.errors import InputError, printable

Reader = Callable[[Any], NDArray[Any]]

_CHANNELS = (1, 3, 4)


def fit_default(
    examples: Any, target: OwnTarget, encoder: Callable[[Any], Any] | None, seed: int
) -> tuple[Scorer, Trial]:
    (features, read), labels = _features_for(examples, encoder), target.labels
    if len(rows := read(examples)) != len(labels):
        raise InputError(f"The encoder gave {len(rows)} rows for {len(labels)} inputs.")
    model, trial = fit_trusted(
        features, rows, labels, len(target.names), seed=seed, rule=target.rule
    )
    return lambda inputs: outputs_of(model, read(inputs)), trial


def _features_for(examples: Any, encoder: Callable[[Any], Any] | None) -> tuple[Features, Reader]:
    """The features that suit the examples, and what turns inputs like them into an array."""
    if isinstance(encoder, nn.Module):
        return Embeddings(), OwnModule(encoder).scores
    if encoder is not None:
        return Embeddings(), lambda inputs: as_numbers(encoder(inputs))
    if isinstance(examples, pandas.DataFrame):
        return _for_frame(examples)
    if (first := as_numbers(examples)).ndim > 4:
        raise InputError(
            f"Inputs of shape {first.shape} are neither a table nor images. For other data, give "
            "encoder= or trusted=."
        )

    def read(inputs: Any) -> NDArray[Any]:
        array = as_numbers(inputs)
        if array.shape[1:] != first.shape[1:]:
            raise InputError(
                f"Each input has the shape {array.shape[1:]}, but each trusted example had "
                f"{first.shape[1:]}."
            )
        if array.ndim == 4 and array.shape[1] not in _CHANNELS and array.shape[3] in _CHANNELS:
            return np.moveaxis(array, 3, 1)
        return array[:, None] if array.ndim == 3 else array

    return (Columns if first.ndim == 2 else Edges).of(read(first)), read


def _for_frame(examples: Any) -> tuple[Features, Reader]:
    """Columns are found by name, and those that hold no numbers are categories."""
    names = examples.columns
    if names.has_duplicates:
        raise InputError("Each column of the inputs needs a name of its own.")
    coded = [at for at, kind in enumerate(examples.dtypes) if kind.kind not in "biuf"]
    known = {name: pandas.Index(_words(examples[name]).unique()) for name in names[coded]}

    def read(inputs: Any) -> NDArray[Any]:
        if hasattr(inputs, "columns") and (missing := [n for n in names if n not in inputs]):
            raise InputError(f"The inputs lack the column '{printable(missing[0])}'.")
        with refused("The inputs are not like the trusted examples."):
            table = pandas.DataFrame(inputs, columns=names)
            for name, words in known.items():
                table[name] = words.get_indexer(_words(table[name]))
            return np.asarray(table.to_numpy(np.float32, na_value=np.nan))

    return Columns.of(read(examples), coded), read


def _words(column: Any) -> Any:
    return column.astype(object).where(column.notna(), "")
