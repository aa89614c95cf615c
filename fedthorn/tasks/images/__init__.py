"""Images, as uint8 arrays of (channels, height, width)."""

import base64
import io
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from fedthorn.config.schema import Config
from fedthorn.config.site import Site
from fedthorn.config.specs import is_plugin
from fedthorn.errors import InputError, UnusableDataError
from fedthorn.tasks.examples import Shape, Source
from fedthorn.tasks.images import folders, standard
from fedthorn.tasks.images.layout import list_images
from fedthorn.tasks.images.pixels import Range
from fedthorn.tasks.task import Task

if TYPE_CHECKING:
    from fedthorn.tasks.network import Network

_DATASETS = {
    "digits": "1,797 images of 8x8, embedded",
    "mnist": "70,000 handwritten digits of 28x28",
    "fashion-mnist": "70,000 images of clothes, 28x28",
    "svhn": "99,289 colour images of house numbers, 32x32",
    "cifar10": "60,000 colour images, 32x32",
}
_MODELS = {
    "small-cnn": "Two convolutions and two linear layers; 106k parameters at 28x28",
    "cnn": "The FedDLAD paper's CNN for the dataset: one of the next two",
    "cnn-mnist": "Five padded convolutions and two linear layers",
    "cnn-fashion": "Five unpadded convolutions and four linear layers; 2.1M parameters",
    "vgg9": "VGG-9 with BatchNorm",
    "paper": "The FedDLAD paper's model for the dataset: vgg9 for colour images, else cnn",
}
_LARGE_SETS: dict[str, object] = {
    "clients": 50,
    "fraction-train": 0.5,
    "rounds": 40,
    "partition": "dirichlet(alpha=0.5)",
    "local-epochs": 1,
    "batch-size": 64,
}
_PRESETS = {
    "mnist": _LARGE_SETS,
    "fashion-mnist": _LARGE_SETS,
    "svhn": _LARGE_SETS | {"model": "vgg9"},
    "cifar10": _LARGE_SETS | {"model": "vgg9"},
}


class Images(Task):
    name = "images"
    site_dataset = "site-images"
    datasets = _DATASETS
    models = _MODELS
    triggers = (
        *("square", "cross", "patch", "blend", "sig", "warp", "frequency"),
        *("a3fl", "iba", "edge-case"),
    )
    worker_bytes = 1 << 30
    size_advice = "For your own images, image-size and image-channels set the shape."

    def recognises(self, config: Config) -> bool:
        return Path(config.dataset).is_absolute() and Path(config.dataset).is_dir()

    def preset(self, dataset: str) -> Mapping[str, object]:
        return _PRESETS.get(dataset, {})

    def model_name(self, name: str, dataset: str) -> str | None:
        if name == "paper" and dataset in ("svhn", "cifar10"):
            return "vgg9"
        if name in ("cnn", "paper"):
            return "cnn-fashion" if dataset == "fashion-mnist" else "cnn-mnist"
        return name if name in self.models or is_plugin(name) else None

    def derived(self, config: Config, given: Mapping[str, object]) -> Mapping[str, object]:
        if config.train_layers or config.dropout:
            raise InputError("train-layers and dropout apply to text models only. Leave them out.")
        if config.image_channels == 2:
            raise InputError("image-channels must be 1 for grey or 3 for colour.")
        if "image-range" in given:
            Range.parse(config.image_range)
        elif config.dataset == self.site_dataset:
            return {"image-range": "auto"}  # until the sites have answered
        elif self.recognises(config):
            return {"image-range": _own_range(config.dataset, self.input_shape(config))}
        return {}

    def load(self, config: Config) -> Source:
        if config.dataset in self.datasets:
            return standard.load(config.dataset, Path(config.data_dir))
        return _own_images(config.dataset, self.input_shape(config), config.image_range)

    def class_names(self, config: Config) -> tuple[str, ...]:
        if config.dataset in self.datasets:
            return standard.CLASSES.get(config.dataset, standard.DIGITS)
        return super().class_names(config)

    def data_files(self, config: Config) -> Mapping[str, Path]:
        if not self.recognises(config):
            return {}
        paths = list_images(Path(config.dataset)).paths
        return {path.relative_to(config.dataset).as_posix(): path for path in paths}

    def site_labels(self, site: Site) -> tuple[str, ...]:
        return list_images(Path(site.data), partial=True).classes

    def site_facts(self, site: Site) -> Mapping[str, str]:
        own = folders.suited_range(list_images(Path(site.data), partial=True))
        return {"image-range": str(own)} if own else {}

    def agreed(self, config: Config, facts: Sequence[Mapping[str, object]]) -> Mapping[str, object]:
        if config.image_range != "auto":
            return {}
        claims = []
        for told in facts:
            with suppress(InputError):
                claims.append(Range.parse(told.get("image-range")))
        return {"image-range": str(folders.agreed_range(claims))}

    def load_site(self, config: Config, site: Site, shape: Shape) -> Source:
        listing = list_images(Path(site.data), partial=True)
        scale = Range() if config.image_range == "auto" else Range.parse(config.image_range)
        source = folders.load(listing, shape[-1], shape[0], scale)
        if own := folders.suited_range(listing):
            washed_out = own.white > scale.white and np.mean(source.inputs == 255) > 0.5
            if washed_out or own.white <= scale.black or 8 * own.levels < scale.levels:
                raise UnusableDataError(
                    f"this site's images need image-range={own}, and the run has {scale}"
                )
        return source

    def input_shape(self, config: Config) -> Shape:
        return config.image_channels, config.image_size, config.image_size

    def sized(self, shape: Shape) -> Mapping[str, object]:
        return {"image-channels": shape[0], "image-size": shape[-1]}

    def vectors(self, inputs: NDArray[Any]) -> NDArray[np.float32]:
        flat = inputs.reshape(-1, math.prod(inputs.shape[1:])).astype(np.float32)
        flat /= 255
        return flat

    def shifted(self, inputs: NDArray[Any]) -> NDArray[Any]:
        faded: NDArray[Any] = np.rint(0.6 * np.arange(256) + 0.25 * 255).astype(np.uint8)[inputs]
        return faded

    def sample(self, config: Config, encoded: NDArray[Any]) -> dict[str, str]:
        from PIL import Image

        file = io.BytesIO()
        pixels = encoded[0] if len(encoded) == 1 else np.moveaxis(encoded, 0, -1)
        Image.fromarray(pixels).save(file, "PNG")
        return {"png": base64.b64encode(file.getvalue()).decode()}

    def network(self, config: Config, shape: Shape, classes: int) -> "Network":
        from fedthorn.tasks.images.classifier import ImageClassifier

        return ImageClassifier(config.model, shape, classes)

    def trial_inputs(self, config: Config, shape: Shape) -> NDArray[Any]:
        return np.random.default_rng(0).integers(0, 256, (2, *shape), np.uint8)

    def is_proven(self, config: Config) -> bool:
        # Without padding, cnn-fashion needs a certain size.
        return config.model in self.models and config.model != "cnn-fashion"


# The runs of a comparison share these.
@lru_cache(maxsize=2)
def _own_range(dataset: str, shape: Shape) -> str:
    listing = list_images(Path(dataset))
    folders.check_size(listing, shape[-1], shape[0])
    return str(folders.suited_range(listing) or Range())


@lru_cache(maxsize=2)
def _own_images(dataset: str, shape: Shape, scale: str) -> Source:
    return folders.load(list_images(Path(dataset)), shape[-1], shape[0], Range.parse(scale))
