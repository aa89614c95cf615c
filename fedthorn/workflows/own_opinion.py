"""A site's own copy of a run, checked against its own examples and nothing of the server's."""

import os
import shutil
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from fedthorn.config.schema import Config
from fedthorn.data.examples import Examples
from fedthorn.detectors.second_opinion.rules import rule_for
from fedthorn.errors import InputError, printable
from fedthorn.inference.calibrating import add_second_opinion
from fedthorn.inference.predictor import Predictor
from fedthorn.inference.saved_model import SavedModel
from fedthorn.models.devices import choose_device
from fedthorn.models.encoder import Encoder
from fedthorn.models.learner import tensors_of
from fedthorn.models.randomness import seeded_everywhere
from fedthorn.reporting.report import write_report
from fedthorn.runs.allowed import check_fetched
from fedthorn.runs.copies import copied_run
from fedthorn.tasks.catalog import task_of
from fedthorn.tasks.reference_examples import TrustedExamples
from fedthorn.tasks.trusted_models import UNCHECKABLE
from fedthorn.workflows.audit_examples import Related, allowed_config, given_examples

_NAME_IT = "Name your own copy of the public model as model=hf:NAME_OR_FOLDER."


def check_own_copy(
    saved: SavedModel, given: Mapping[str, str], out: Path, model: str | None, plugin_dir: Path
) -> None:
    """`given` has the command's keys. `model` and `plugin_dir` name the user's own code."""
    chosen = Config.checked({key: given[key] for key in given.keys() & {"second-opinion"}})
    if chosen.second_opinion == "off":
        raise InputError("second-opinion= is the share of accuracy that the check may cost.")
    run = Predictor(saved, model, plugin_dir, given.get("device", "auto"))
    if not rule_for(run.task.target):
        raise InputError(UNCHECKABLE)
    choose_device(run.task.config.device)
    config = allowed_config(run, saved.config)
    config = config.model_copy(update={"second_opinion": chosen.second_opinion})
    encoder = _public_encoder(run, config, given.get("model"))
    examples = given_examples(run, given["reference"], given)
    held_out = given_examples(run, given["held-out"], given) if "held-out" in given else None
    if held_out:
        _check_apart(examples, held_out)
    groups = examples.group if isinstance(examples, Related) else None
    trusted = TrustedExamples(examples, groups=groups, held_out=held_out)
    with copied_run(saved.folder, out, private=True) as copy:
        add_second_opinion(
            copy, config, run.learner, trusted, test=held_out, private=True, encoder=encoder
        )
        if not os.access(saved.folder.private, os.X_OK):  # one with little in it counts as damage
            shutil.rmtree(copy.private)
        write_report(copy.path)


def _public_encoder(run: Predictor, config: Config, named: str | None) -> Encoder | None:
    """A pretrained model as it was published. The server could have changed the run's copy."""
    if named:
        if not (named.startswith("hf:") and run.task.config.model.startswith(("hf:", "kept:"))):
            raise InputError("model= names the Hugging Face model that a run began from, if any.")
        folder = Path(named[3:]).expanduser()
        config = config.model_copy(
            update={"model": f"hf:{folder.resolve()}" if folder.is_dir() else named}
        )
    elif config.model.startswith("hf:"):
        check_fetched({"model": config.model}, run.saved.folder.path)
        source, inside = Path(config.model[3:]), run.saved.folder.path.resolve()
        if source.exists() and source.resolve().is_relative_to(inside):
            raise InputError(f"The run names one of its own folders as its model. {_NAME_IT}")
        if source.is_absolute() and not source.is_dir():
            raise InputError(
                f"The run began from {printable(source)}, which is not here. {_NAME_IT}"
            )
    with seeded_everywhere(config.seed):
        encoder = task_of(config).model.encoder(run.saved.shape, len(run.classes))
    shapes = {name: own.shape for name, own in tensors_of(run.module).items()}
    if encoder and any(shapes.get(k) != v.shape for k, v in tensors_of(encoder.model).items()):
        raise InputError(f"{printable(config.model)} is not of the run's architecture. {_NAME_IT}")
    return encoder


def _check_apart(reference: Examples, held_out: Examples) -> None:
    """A few copies are chance in a table with few values."""

    def digests(examples: Examples) -> list[int]:
        return [hash(np.asarray(examples.inputs[at]).tobytes()) for at in range(len(examples))]

    known = digests(reference)
    copies = np.isin(digests(held_out), known).mean()
    if copies > 0.5 and len(set(known)) > 0.9 * len(known):
        raise InputError(
            f"{copies:.0%} of the held-out examples are in the reference too, so they would "
            "flatter the trusted model. Give other ones, or leave held-out= out."
        )
