"""From a run's folder to what an audit may see of it: its models, its history, clean examples.

The run's attack, trigger and roles stop here.
"""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fedthorn.config import plugins
from fedthorn.data.examples import Examples
from fedthorn.data.readers.arrays.files import array_names, read_array
from fedthorn.data.targets.choices import Choices
from fedthorn.detectors.audit.attribution import RunHistory
from fedthorn.detectors.audit.case import Case, Conversion
from fedthorn.detectors.audit.input_kinds import Decode, features_of, recognise_inputs
from fedthorn.detectors.audit.space import Space
from fedthorn.detectors.audit.trusted import Reader, trusted_model
from fedthorn.detectors.second_opinion.features import Embeddings
from fedthorn.errors import InputError
from fedthorn.inference.predictor import Predictor
from fedthorn.inference.saved_model import SavedModel, trained_summary
from fedthorn.launch.fingerprints import check_unchanged
from fedthorn.models.devices import choose_device
from fedthorn.models.encoder import Encoder
from fedthorn.models.randomness import seeded_everywhere
from fedthorn.models.reference import Reference
from fedthorn.models.user_modules import as_inputs, class_numbers, own_module, tensors_for
from fedthorn.runs.allowed import check_fetched
from fedthorn.runs.folder import MODEL, RunFolder
from fedthorn.runs.history import History
from fedthorn.strategies.arguments import check_arguments
from fedthorn.strategies.core.layout import Model
from fedthorn.tasks.catalog import task_of
from fedthorn.tasks.learners import new_learner
from fedthorn.workflows.audit_examples import allowed_config, clean_examples, held_out_half
from fedthorn.workflows.suspects import few, suspects_at, with_suspects


class AuditedRun(NamedTuple):
    """An audit is given the `case`, the `space` and the `history`, but never the folder."""

    folder: RunFolder
    case: Case
    space: Space

    def history(self) -> RunHistory | None:
        """None if there is no history, or none of two clients to compare."""
        if not os.access(self.folder.private, os.X_OK):
            return None
        spans = History.within(self.folder.private).spans(self.folder.summary()["rounds"])
        spans = [span for span in spans if set(span.arrays) <= self.case.model.keys()]
        past = RunHistory.of(spans) if spans else None
        return past if past and len(past.clients) > 1 else None


class Request(NamedTuple):
    """The arguments of `fedthorn audit` and `repair`. A user's own app has no `saved` model."""

    run: Path
    saved: SavedModel | None
    given: dict[str, str]
    model: str | None = None
    plugin_dir: Path = Path()

    def open(self) -> AuditedRun:
        if not self.saved:
            return _from_app_files(self)
        run = self.load(self.saved)
        return from_run(run, clean_examples(run, self.given)[0], self.given)

    def load(self, saved: SavedModel) -> Predictor:
        check_fetched(saved.config.to_dict(), saved.folder.path)
        check_unchanged(saved.folder, "model", "init")
        run = Predictor(saved, self.model, self.plugin_dir, self.given.get("device", "auto"))
        run.task.inputs.trigger_space()  # which refuses what cannot be audited
        choose_device(run.task.config.device)  # so that results on a GPU repeat
        return run


def from_run(
    run: Predictor, examples: Examples, given: Mapping[str, str] | None = None
) -> AuditedRun:
    probe, start, inputs = (
        Reference.of(run.learner, examples),
        _first_model(run),
        examples.inputs[:],
    )
    model, choices = run.learner.arrays(), run.task.target.choices(examples.labels, run.classes)
    trusted = trusted_model(_features(run, inputs), torch.tensor(inputs), choices)
    case = Case(probe, Conversion.identity(), model, start, choices, trusted)
    case = replace(case, held_out=held_out_half(examples, choices))
    if given and "suspect" in given:
        case = with_suspects(case, suspects_at(Path(given["suspect"]).expanduser(), run, given))
    return AuditedRun(run.saved.folder, case, run.task.inputs.trigger_space())


def _features(run: Predictor, inputs: NDArray[Any]) -> Reader:
    """Those of the run's second opinion, whether it has one or not."""
    encoder = run.check.encoder if run.check else _public_encoder(run)
    if not encoder:
        features = run.task.inputs.trusted_features(inputs)
        return lambda batch: features(batch.cpu())
    device, size = run.learner.device, encoder.learner.prediction_batch
    encoder.to(device)
    return lambda batch: Embeddings()(torch.cat([*map(encoder, batch.to(device).split(size))]))


def _public_encoder(run: Predictor) -> Encoder | None:
    config = allowed_config(run, run.saved.config)
    with seeded_everywhere(config.seed):
        return task_of(config).model.encoder(run.saved.shape, len(run.classes))


def from_app(
    folder: RunFolder,
    module: nn.Module,
    inputs: Any,
    labels: Any,
    classes: Sequence[str] | None = None,
    decode: Decode | None = None,
    suspects: Any = None,
) -> AuditedRun:
    """The run of a user's own Flower app, with the arguments of `audit_model`."""
    check_arguments(decode=decode)
    trained_summary(folder)
    if labels is None:
        raise InputError("An audit needs the clean examples' labels.")
    folder.check_file(MODEL)
    model = folder.model()
    if isinstance(module, nn.Module):  # another architecture is the likeliest cause of any failure
        tensors_for(module, model)
    probe = Reference(module, inputs, labels)
    probe.check_fits(model)
    space, conversion = recognise_inputs(probe, decode)
    count = probe.logits(model, 2).shape[1]
    if len(names := list(map(str, classes or range(count)))) != count:
        raise InputError(f"There are {len(names)} class names for the model's {count} scores.")
    stored = History.within(folder.private).start()
    start = stored or {name: np.zeros_like(array) for name, array in model.items()}
    if suspects is not None:
        suspects = few(conversion.to_search(_like_examples(suspects, probe)))
    given = conversion.to_search(probe.inputs)[probe.order.argsort()]
    choices = Choices.of_classes(class_numbers(labels, len(given)), names)
    trusted = trusted_model(features_of(space, given), given, choices)
    case = Case(probe, conversion, model, start, choices, trusted, suspects)
    return AuditedRun(folder, case, space)


def _from_app_files(request: Request) -> AuditedRun:
    path, _, given, model, plugin_dir = request
    if not (model and "reference" in given):
        raise InputError(
            f"A strategy in another Flower app wrote {path}, and only that app knows the "
            "model. Add --model MODULE:FACTORY and reference=FILE.npz, with the arrays `inputs` "
            "and `labels`, or call fedthorn.audit_model or repair_model from Python."
        )
    inputs, labels = _arrays_in(reference := Path(given["reference"]).expanduser())
    if labels is None:
        raise InputError(f"{reference} needs an array `labels`, with each example's class number.")
    plugins.look_in(str(plugin_dir.expanduser().resolve()))
    shape = (next(iter(inputs.values())) if isinstance(inputs, dict) else inputs).shape[1:]
    module = own_module(model, shape, len(np.unique(labels)))
    module.to(choose_device(given.get("device", "auto")))
    suspects = _arrays_in(Path(given["suspect"]).expanduser())[0] if "suspect" in given else None
    return from_app(RunFolder(path), module, inputs, labels, suspects=suspects)


def _first_model(run: Predictor) -> Model:
    """Built again as the run built it."""
    config = allowed_config(run, run.saved.config).model_copy(update={"device": "cpu"})
    try:
        return new_learner(config, run.saved.shape, len(run.classes)).initial
    except InputError as error:
        raise InputError(
            f"The model is compared with the one that the run began from, which is not here. "
            f"{error}"
        ) from error


def _arrays_in(path: Path) -> tuple[Any, NDArray[Any] | None]:
    """The inputs, which are one array or several by name, and any labels."""
    arrays = {name: read_array(path, name) for name in array_names(path)}
    labels = arrays.pop("labels", None)
    if not arrays:
        raise InputError(f"{path} needs an array `inputs`.")
    return arrays.get("inputs", arrays), labels


def _like_examples(suspects: Any, probe: Reference) -> dict[str, Tensor]:
    given, clean = as_inputs(suspects), probe.inputs
    if {k: v.shape[1:] for k, v in given.items()} != {k: v.shape[1:] for k, v in clean.items()}:
        raise InputError("The suspicious inputs must be a batch of the clean ones' form.")
    return {k: v.to(probe.learner.device, clean[k].dtype) for k, v in given.items()}
