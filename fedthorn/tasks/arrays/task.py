"""Signals and other arrays from an .npz file, as float32 in the form that a schema describes."""

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from fedthorn.config.schema import Config
from fedthorn.config.site import Site
from fedthorn.config.specs import is_plugin
from fedthorn.data import label_checks
from fedthorn.data.arrays import loading, summary
from fedthorn.data.arrays.loading import ArrayOptions
from fedthorn.data.cache import files_in
from fedthorn.data.drawing import as_sample
from fedthorn.data.examples import NewInputs, RawData, Shape
from fedthorn.data.partitions import site_column
from fedthorn.data.readers import arrays
from fedthorn.data.readers.arrays.schema import LINEAR, ArraySchema
from fedthorn.errors import InputError, RunError
from fedthorn.tasks.task import (
    InputSpace,
    ModelBuilder,
    ModelSaver,
    Reader,
    SiteAgreement,
    Stamp,
    Task,
)

if TYPE_CHECKING:
    from fedthorn.detectors.audit.space import Space
    from fedthorn.detectors.second_opinion.features import Features
    from fedthorn.models.learner import Learner
    from fedthorn.tasks.programs import Checker

_AT_SITES = "site-arrays"
_MODELS = {"array-net": "For arrays: a 1-D convolutional network for signals, and else the mlp"}
_BUILT_IN = (*_MODELS, "mlp", "linear")
_USAGE = """
# Needs torch and numpy. In a shell: python predict.py new.npz
from predict import predict

print(predict("new.npz"))  # or an .npy file, or an array, in the units of the training data
"""
_SCRIPT = '''"""Answer each example of an .npz or .npy file: python predict.py FILE [--overruled]"""

from preprocessing.standalone import ExportedModel
'''

_parsed = lru_cache(maxsize=2)(ArraySchema.parse)


class ArrayReader(Reader):
    def load(self) -> RawData:
        return _loaded(self.config)[0]

    def files(self) -> Mapping[str, Path]:
        return files_in(Path(self.config.dataset))

    def load_site(self, site: Site, shape: Shape) -> RawData:
        options, schema = ArrayOptions.of(site.data, site), str(_schema(self.config))
        return loading.load(options._replace(schema=schema, at_site=True, as_written=True))[0]

    def input_shape(self) -> Shape:
        return _schema(self.config).encoded_shape

    def new_inputs(self, shape: Shape, given: object) -> Iterator[NewInputs]:
        yield NewInputs(_schema(self.config).prepare(given))


class ArraySiteAgreement(SiteAgreement):
    def labels(self, site: Site) -> tuple[str, ...]:
        from fedthorn.data.arrays.columns import group_ids_in, labels_in

        options = ArrayOptions.of(site.data, site)
        path, target = options.path, options.target
        found = labels_in(path, target, _described(options)[0])
        # Or a wrong group-column would fail only in a round.
        group_ids_in(path, site.group_column, found.is_known, target.columns)
        return label_checks.told_by_site(site, target, found)

    def facts(self, site: Site, dropped: Sequence[str]) -> Mapping[str, str]:
        return {"arrays": str(_described(ArrayOptions.of(site.data, site))[1])}

    def agree(self, facts: Sequence[Mapping[str, object]]) -> Mapping[str, object]:
        config = self.config
        if config.array_schema or config.dataset != _AT_SITES:
            return {"array-schema": str(_schema(config))}
        if not (claims := [*filter(None, (summary.claim_in(f.get("arrays")) for f in facts))]):
            raise RunError("No site holds arrays. Start each with data=FILE.npz.")
        return {"array-schema": str(summary.agreed_schema(claims, config.array_layout))}

    def disagreements(self, facts: Mapping[str, Mapping[str, object]]) -> list[str]:
        claims = {site: summary.claim_in(told.get("arrays")) for site, told in facts.items()}
        return summary.disagreements(_schema(self.config), {k: v for k, v in claims.items() if v})


class ArrayModelBuilder(ModelBuilder):
    size_advice = "Its factory can take input_shape."

    def is_small(self) -> bool:
        return False  # a signal may be of any length

    def _build(self, shape: Shape, classes: int) -> "Learner":
        from fedthorn.tasks.arrays.classifier import ArrayClassifier

        config = self.config
        return ArrayClassifier(config.model, _schema(config), classes, config.dropout)

    def trial_inputs(self, shape: Shape) -> NDArray[Any]:
        return np.zeros((2, *shape), np.float32)

    def is_proven(self) -> bool:
        return self.config.model in _BUILT_IN


class ArrayInputSpace(InputSpace):
    def vectors(self, inputs: NDArray[Any]) -> NDArray[np.float32]:
        return loading.vectors(inputs)

    def trusted_features(self, inputs: NDArray[Any]) -> "Features":
        from fedthorn.detectors.second_opinion.features import Columns, Edges
        from fedthorn.detectors.second_opinion.waves import Waves

        if inputs.ndim == 2:
            is_raw = _schema(self.config).layout == "raw"
            return Columns.of(inputs, squashed_beyond=1e30 if is_raw else LINEAR)
        return (
            Edges.of(inputs[:: len(inputs) // 1000 + 1]) if inputs.ndim == 4 else Waves.of(inputs)
        )

    def shift(self, inputs: NDArray[Any]) -> NDArray[Any]:
        return np.asarray(0.7 * inputs + 0.5)

    def trigger_space(self) -> "Space":
        from fedthorn.detectors.audit.columns import ColumnSpace
        from fedthorn.detectors.audit.pixels import PixelSpace
        from fedthorn.detectors.audit.signals import HIGHEST, SignalSpace

        schema = _schema(self.config)
        axes = len(schema.encoded_shape)
        if axes > 3 or (axes > 1 and schema.layout == "raw"):
            raise InputError(
                "An audit takes arrays that are rows of features, or scaled signals or images."
            )
        return (ColumnSpace(), SignalSpace(), PixelSpace(-HIGHEST, HIGHEST))[axes - 1]

    def show_trigger(self, shape: Shape, stamp: Stamp) -> dict[str, str]:
        return as_sample(stamp(np.zeros((1, *shape), np.float32))[0])

    def sample(self, encoded: NDArray[Any]) -> dict[str, str]:
        return as_sample(encoded)


class ArrayModelSaver(ModelSaver):
    usage = _USAGE

    def settings_from_data(self) -> Mapping[str, object]:
        return {"array-schema": str(_schema(self.config))}

    def export(
        self,
        learner: "Learner",
        example: NDArray[Any],
        classes: Sequence[str],
        folder: Path,
        check: "Checker | None",
    ) -> None:
        from fedthorn.tasks.programs import copy_preprocessing, write_script

        super().export(learner, example, classes, folder, check)
        more = "prepare = exported.prepare\n"
        write_script(
            _SCRIPT, learner.target.converted(), classes, folder, checked=bool(check), more=more
        )
        (folder / "arrays.json").write_text(str(_schema(self.config)), encoding="utf-8")
        copy_preprocessing(arrays, folder)


class Arrays(Task):
    name = "arrays"
    site_dataset = _AT_SITES
    datasets: Mapping[str, str] = {}
    models = _MODELS
    defaults: Mapping[str, object] = {"model": "array-net", "clients": 10, "partition": "iid"}
    can_shift = True
    triggers = ("pulse", "tone", "edge-case", "adaptive")
    parts = ArrayReader, ArraySiteAgreement, ArrayModelBuilder, ArrayInputSpace, ArrayModelSaver

    @classmethod
    def recognises(cls, config: Config) -> bool:
        path = Path(config.dataset)
        return path.is_absolute() and path.suffix.lower() in (".npz", ".npy") and not path.is_dir()

    @classmethod
    def model_name(cls, name: str, dataset: str) -> str | None:
        is_own = is_plugin(name) and not name.startswith("hf:")
        return name if name in _BUILT_IN or is_own else None

    def derive_defaults(self, given: Mapping[str, object]) -> Mapping[str, object]:
        config = self.config
        if config.train_layers:
            raise InputError("train-layers does not apply to arrays. Leave it out.")
        if config.dataset == _AT_SITES:
            return {}
        # A small set needs more steps than one pass gives.
        is_small = len(self.reader.load().labels) < 5000
        return {"batch-size": 16 if is_small else 64, "local-epochs": 2 if is_small else 1}


def _loaded(config: Config) -> tuple[RawData, ArraySchema]:
    if config.dataset.lower().endswith(".npy"):
        raise InputError(
            f"{config.dataset} holds one array, and training needs labels too. Save both as "
            "numpy.savez(file, inputs=..., labels=...)."
        )
    options = ArrayOptions.of(config.dataset, config)._replace(
        layout=config.array_layout, sites=site_column(config.partition), schema=config.array_schema
    )
    return loading.load(options)


def _schema(config: Config) -> ArraySchema:
    return _parsed(config.array_schema) if config.array_schema else _loaded(config)[1]


@lru_cache(maxsize=1)
def _described(options: ArrayOptions) -> tuple[int, ArraySchema]:
    """How many examples a site has, and what it tells of them."""
    inputs = loading.inputs_in(options.path)
    return len(inputs), summary.summarise(inputs, "auto")
