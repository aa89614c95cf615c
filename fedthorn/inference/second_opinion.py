"""A run's second opinion in its folder: storing it, and opening it with no download."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from fedthorn.detectors.second_opinion.calibration import Calibration
from fedthorn.detectors.second_opinion.check import Answers
from fedthorn.detectors.second_opinion.trusted import TrustedModel
from fedthorn.errors import InputError
from fedthorn.inference.saved_model import SavedModel
from fedthorn.models import weights
from fedthorn.models.devices import find_device
from fedthorn.models.encoder import Encoder
from fedthorn.models.learner import Learner
from fedthorn.models.randomness import seeded_everywhere
from fedthorn.runs.folder import MODEL, RunFolder
from fedthorn.runs.formats import DamagedError, checksum, write_arrays
from fedthorn.runs.opinions import OPINION, SECOND_OPINION
from fedthorn.tasks.task import Task

_ENCODER = "encoder."


@dataclass(frozen=True, eq=False)
class Check:
    """A trusted model, and its calibration for one federated model."""

    trusted: TrustedModel
    calibration: Calibration

    @property
    def encoder(self) -> Encoder | None:
        return self.trusted.encoder if isinstance(self.trusted.encoder, Encoder) else None

    @cached_property
    def slack(self) -> Tensor:
        return torch.tensor(self.calibration.slack, device=self.trusted.head.device)

    def answers(self, logits: Tensor, inputs: Tensor) -> Answers:
        """Given the federated model's `logits` for a batch of encoded `inputs`."""
        return self.trusted.rule.answers(logits, self.trusted(inputs), self.slack)

    def store(self, folder: RunFolder, learner: Learner, *, private: bool) -> str:
        """Gives the file's id. Of an encoder, it holds only the arrays that the `learner` lacks."""
        (model, kind), (slack, found) = self.trusted.stored(), self.calibration.stored()
        arrays, facts = model | slack, kind | found | {"model": folder.model_checksums()}
        facts["id"] = name = checksum(facts, arrays)
        if encoder := self.encoder:
            held = learner.views()
            for key, array in encoder.learner.views().items():
                if not np.array_equal(array, held[key]):
                    arrays[_ENCODER + key] = array
        write_arrays(folder.path / OPINION, "opinion", arrays, facts, private=private)
        return name


def load_check(saved: SavedModel, task: Task) -> Check | None:
    """None if the run has none. The `task` is that of the saved model's `local_config`."""
    folder = saved.folder
    if not folder.summary().get(SECOND_OPINION):
        return None
    arrays, facts = folder.opinion()
    with seeded_everywhere(task.config.seed):
        encoder = task.model.encoder(saved.shape, len(saved.classes))
    try:
        if encoder:
            own = {k.removeprefix(_ENCODER): a for k, a in arrays.items() if k.startswith(_ENCODER)}
            weights.attach_changed(encoder.model, folder.path / MODEL, own)
        trusted = TrustedModel.rebuilt(arrays, facts, encoder)
        calibration = Calibration.rebuilt(arrays, facts)
    except InputError as error:
        raise DamagedError(folder.path / OPINION, "it does not fit the run", str(error)) from error
    return Check(trusted.to(find_device(task.config.device)).eval(), calibration)
