"""A classifier as programs that PyTorch alone can load, and the predict.py that runs them."""

import inspect
import io
import json
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fedthorn import errors
from fedthorn.detectors.second_opinion.trusted import TrustedModel
from fedthorn.errors import InputError, cause
from fedthorn.models.learner import Learner, tensors_of
from fedthorn.tasks import answering

_SCRIPT_END = """
exported = ExportedModel(Path(__file__).parent, checked={checked})
answering = Answering(Path(__file__).parent, exported, {decode})
predict, predict_columns = answering.predict, answering.predict_columns
{more}
if __name__ == "__main__":
    answering.main(sys.argv[1:], __doc__)
"""


class UntraceableError(InputError):
    """torch.export cannot follow a module."""


class Checker(nn.Module):
    """Gives the checked scores for a model's `logits`, and which of its answers are overruled."""

    slack: Tensor

    def __init__(self, trusted: TrustedModel, slack: Tensor) -> None:
        super().__init__()
        self.trusted = trusted
        self.register_buffer("slack", slack)

    def forward(self, inputs: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
        answers = self.trusted.rule.answers(logits, self.trusted(inputs), self.slack)
        return answers.scores, answers.overruled

    def of_embeddings(self) -> "Checker":
        """The same without its encoder, whose outputs it takes as its inputs."""
        return Checker(self.trusted.with_encoder(None), self.slack)


class Scores(nn.Module):
    """A learner's scores, checked if there is a `check`. If it `marks`, as the check gives them."""

    def __init__(self, learner: Learner, check: Checker | None, *, marks: bool = False) -> None:
        super().__init__()
        self.module, self._logits = learner.model, learner.forward
        self.check, self._marks, self._in_units = check, marks, learner.target.in_units

    def forward(self, inputs: Tensor) -> object:
        if self.check is None:
            return self._in_units(self._logits(inputs))
        scores, overruled = self.check(inputs, self._logits(inputs))
        return (self._in_units(scores), overruled) if self._marks else self._in_units(scores)


def write_program(module: nn.Module, path: Path, *examples: Tensor) -> None:
    """It takes batches like the `examples`, of any size."""
    for tensor in tensors_of(module.eval()).values():
        tensor.data = tensor.data.contiguous()  # the archive's writer warns of any other layout
    try:
        any_batch = [{0: torch.export.Dim.DYNAMIC} for _ in examples]
        program = torch.export.export(module, examples, dynamic_shapes=any_batch)
    except Exception as error:  # a user's own module may do anything
        raise UntraceableError(f"torch.export cannot follow the model: {cause(error)}") from error
    program.example_inputs = None  # they would be pickled
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it names this machine's paths
    torch.export.save(program, archive := io.BytesIO())  # on a full disk, torch would abort
    path.write_bytes(archive.getbuffer())


def write_answers(learner: Learner, check: Checker, example: NDArray[Any], folder: Path) -> None:
    write_program(Scores(learner, check, marks=True), folder / "answers.pt2", torch.tensor(example))


def copy_preprocessing(package: ModuleType, folder: Path) -> None:
    """The very modules that prepared the training data, with our errors in place of their own."""
    (copy := folder / "preprocessing").mkdir()
    for path in (*Path(*package.__path__).glob("*.py"), Path(errors.__file__)):
        shutil.copyfile(path, copy / path.name)


def write_script(
    source: str, target: Any, classes: Sequence[str], folder: Path, *, checked: bool, more: str = ""
) -> None:
    """predict.py, as one file. The `source` defines `ExportedModel`, and `more` further names.

    The `target` decodes what that model gives, which for a program is in the user's units.
    """
    answers, facts = target.decoding(len(classes))
    modules = sys.modules[answers.__module__], answering
    end = _SCRIPT_END.format(checked=checked, more=more, decode=answers.__name__)
    parts = source, *map(inspect.getsource, modules), end
    (folder / "predict.py").write_text("\n\n".join(parts), encoding="utf-8")
    (folder / "classes.json").write_text(json.dumps(classes), encoding="utf-8")
    (folder / "answers.json").write_text(json.dumps(facts), encoding="utf-8")
