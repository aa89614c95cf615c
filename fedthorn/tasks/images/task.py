"""Images, as uint8 arrays of (channels, height, width)."""

import base64
import inspect
import io
import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fedthorn.config.schema import Config
from fedthorn.config.site import Site
from fedthorn.config.specs import is_plugin
from fedthorn.data import label_checks
from fedthorn.data.cache import files_in
from fedthorn.data.examples import NewInputs, RawData, Shape, Sites
from fedthorn.data.partitions import ByFolder, make_partition
from fedthorn.data.readers.images import folders, packed, standalone, standard
from fedthorn.data.readers.images.listing import Listing
from fedthorn.data.readers.images.new_images import new_inputs
from fedthorn.data.readers.images.pixels import Range
from fedthorn.data.targets.catalog import target_of
from fedthorn.errors import InputError, UnusableDataError
from fedthorn.tasks.images.pretrained import (
    SIZE_ADVICE,
    has_weights,
    is_timm,
    pretrained,
    torchvision_name,
    torchvision_weights,
)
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
    from fedthorn.models.encoder import Encoder
    from fedthorn.models.learner import Learner
    from fedthorn.tasks.programs import Checker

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
    "resnet18": "ResNet-18 whose first layers suit small images; 11M parameters",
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

# What training keeps for each pixel of a batch, in a ResNet-50 or a ViT-B.
_ACTIVATION_BYTES = 2500


class ImageReader(Reader):
    def load(self) -> RawData:
        config = self.config
        if config.dataset in _DATASETS:
            return standard.load(config.dataset, Path(config.data_dir))
        scale = Range.parse(config.image_range)
        raw = _own_images(_listing(config), config.image_size, config.image_channels, scale)
        return label_checks.checked(config, self.task.target, raw)

    def class_names(self) -> tuple[str, ...]:
        if self.config.dataset in _DATASETS:
            return standard.CLASSES.get(self.config.dataset, standard.DIGITS)
        return super().class_names()

    def sites(self) -> Sites | None:
        return None if self.config.dataset in _DATASETS else _listing(self.config).sites

    def files(self) -> Mapping[str, Path]:
        config = self.config
        place = Path(config.dataset.removeprefix("hf:"))
        if config.dataset.startswith("hf:") or not place.is_absolute() or packed.is_packed(place):
            return files_in(place)
        listing = _listing(config, folders.listing_of)
        depth = len(place.parts)
        return {"/".join(path.parts[depth:]): path for path in listing.origins}

    def load_site(self, site: Site, shape: Shape) -> RawData:
        listing, scale = _site_listing(site), _scale(self.config) or Range()
        raw = folders.load(listing, shape[-1], shape[0], scale)
        if own := folders.suited_range(listing):
            sample = slice(None, None, max(1, len(raw.labels) // 100))
            washed_out = own.white > scale.white and np.mean(raw.inputs[sample] == 255) > 0.5
            if washed_out or own.white <= scale.black or 8 * own.levels < scale.levels:
                raise UnusableDataError(
                    f"this site's images need image-range={own}, and the run has {scale}"
                )
        return raw

    def input_shape(self) -> Shape:
        if self.config.dataset in _DATASETS:
            return self.load().inputs.shape[1:]
        return self.config.image_channels, self.config.image_size, self.config.image_size

    def settings_for_shape(self, shape: Shape) -> Mapping[str, object]:
        if self.config.model.startswith("hf:") or torchvision_weights(self.config.model):
            return {}  # it resizes a standard dataset to the image-size that it has
        return {"image-channels": shape[0], "image-size": shape[-1]}

    def new_inputs(self, shape: Shape, given: object) -> Iterator[NewInputs]:
        return new_inputs(given, shape, _scale(self.config))


class ImageSiteAgreement(SiteAgreement):
    def labels(self, site: Site) -> tuple[str, ...]:
        (listing := _site_listing(site)).group_ids(site.group_column)  # or it would fail in a round
        if not site.labels_as_written:
            target_of(site).checked("", listing.found)
        return target_of(site).told(listing.found)

    def facts(self, site: Site, dropped: Sequence[str]) -> Mapping[str, str]:
        own = folders.suited_range(_site_listing(site))
        return {"image-range": str(own)} if own else {}

    def agree(self, facts: Sequence[Mapping[str, object]]) -> Mapping[str, object]:
        if self.config.image_range != "auto":
            return {}
        claims = []
        for told in facts:
            with suppress(InputError):
                claims.append(Range.parse(told.get("image-range")))
        return {"image-range": str(folders.agreed_range(claims))}


class ImageModelBuilder(ModelBuilder):
    size_advice = SIZE_ADVICE

    def imports(self) -> Sequence[str]:
        if self.config.model.startswith("hf:"):
            return ["timm" if is_timm(self.config.model[3:]) else "transformers.modeling_utils"]
        return ["torchvision"] if self.config.model.startswith(("resnet18", "torchvision.")) else []

    def worker_memory(self) -> int:
        pixels = self.config.batch_size * self.config.image_size**2
        is_tiny = self.config.model == "small-cnn"
        return super().worker_memory() + (0 if is_tiny else pixels * _ACTIVATION_BYTES)

    def _build(self, shape: Shape, classes: int) -> "Learner":
        from fedthorn.tasks.images.classifier import ImageClassifier

        return ImageClassifier(self.config, shape, classes)

    def encoder(self, shape: Shape, classes: int) -> "Encoder | None":
        from fedthorn.tasks.images.classifier import image_encoder

        return image_encoder(self.config, shape, classes) if pretrained(self.config.model) else None

    def trial_inputs(self, shape: Shape) -> NDArray[Any]:
        return np.random.default_rng(0).integers(0, 256, (2, *shape), np.uint8)

    def is_proven(self) -> bool:
        # Without padding, cnn-fashion needs a certain size.
        model = self.config.model
        return model in self.task.models and model != "cnn-fashion" and not self.config.train_layers


class ImageInputSpace(InputSpace):
    def vectors(self, inputs: NDArray[Any]) -> NDArray[np.float32]:
        if inputs.shape[-1] > 128:  # thousands are compared at once
            inputs = inputs[..., :: inputs.shape[-1] // 56, :: inputs.shape[-1] // 56]
        flat = inputs.reshape(-1, math.prod(inputs.shape[1:])).astype(np.float32)
        flat /= 255
        return flat

    def trusted_features(self, inputs: NDArray[Any]) -> "Features":
        from fedthorn.detectors.second_opinion.features import Edges

        return Edges.of(inputs[:: len(inputs) // 1000 + 1])  # enough to find their range

    def shift(self, inputs: NDArray[Any]) -> NDArray[Any]:
        faded: NDArray[Any] = np.rint(0.6 * np.arange(256) + 0.25 * 255).astype(np.uint8)[inputs]
        return faded

    def trigger_space(self) -> "Space":
        from fedthorn.detectors.audit.pixels import PixelSpace

        return PixelSpace()

    def show_trigger(self, shape: Shape, stamp: Stamp) -> dict[str, str]:
        """On faint squares, since a warp would not show on plain grey."""
        rows, columns = np.indices(shape[1:]) // max(1, shape[-1] // 8)
        squares = np.broadcast_to(120 + 16 * ((rows + columns) % 2), (1, *shape))
        return self.sample(stamp(squares.astype(np.uint8))[0])

    def sample(self, encoded: NDArray[Any]) -> dict[str, str]:
        file = io.BytesIO()
        pixels = encoded[0] if len(encoded) == 1 else np.moveaxis(encoded, 0, -1)
        Image.fromarray(pixels).save(file, "PNG")
        return {"png": base64.b64encode(file.getvalue()).decode()}


class ImageModelSaver(ModelSaver):
    usage = 'from predict import predict\n\nprint(predict(["first.png", "second.jpg"]))'

    def save(self, learner: "Learner", folder: Path) -> None:
        if self.config.model.startswith("hf:"):
            _save_for_hub(self.config, learner, folder, classes=())

    def saved_config(self, folder: Path) -> Config:
        model = self.config.model
        if model.startswith("hf:"):
            model = f"hf:{folder.resolve()}"
        elif pretrained(model):
            model = f"{model.removesuffix(')')}, load=false)"
        return self.config.model_copy(update={"model": model, "train_layers": 0})

    def export(
        self,
        learner: "Learner",
        example: NDArray[Any],
        classes: Sequence[str],
        folder: Path,
        check: "Checker | None",
    ) -> None:
        from fedthorn.tasks.hub_heads import head_in_units
        from fedthorn.tasks.programs import write_answers, write_script

        target = learner.target.converted()
        if self.config.model.startswith("hf:"):
            with head_in_units(learner, example, classes) as head:
                _save_for_hub(self.config, learner, folder, head.names)
            target = target if check else head.target
            if check:
                write_answers(learner, check, example, folder)
        else:
            super().export(learner, example, classes, folder, check)
        scale = _scale(self.config) or Range()
        steps = {"size": example.shape[-1], "channels": example.shape[1], **scale._asdict()}
        (folder / "preprocessing.json").write_text(json.dumps(steps))
        write_script(inspect.getsource(standalone), target, classes, folder, checked=bool(check))


class Images(Task):
    name = "images"
    site_dataset = "site-images"
    datasets = _DATASETS
    models = _MODELS
    can_shift = True
    triggers = (
        *("square", "cross", "patch", "blend", "sig", "warp", "frequency"),
        *("a3fl", "iba", "edge-case", "adaptive"),
    )
    parts = ImageReader, ImageSiteAgreement, ImageModelBuilder, ImageInputSpace, ImageModelSaver

    @classmethod
    def recognises(cls, config: Config) -> bool:
        if Path(config.dataset).is_absolute() and Path(config.dataset).is_dir():
            return True
        return packed.holds_images(config.dataset, config.data_dir, config.text_column)

    @classmethod
    def preset(cls, dataset: str) -> Mapping[str, object]:
        if dataset in ("svhn", "cifar10"):
            return _LARGE_SETS | {"model": "vgg9"}
        return _LARGE_SETS if dataset in ("mnist", "fashion-mnist") else {}

    @classmethod
    def model_name(cls, name: str, dataset: str) -> str | None:
        if name == "paper" and dataset in ("svhn", "cifar10"):
            return "vgg9"
        if name in ("cnn", "paper"):
            return "cnn-fashion" if dataset == "fashion-mnist" else "cnn-mnist"
        if name in cls.models or name.startswith("hf:") or is_plugin(name):
            return name
        return torchvision_name(name)

    def derive_defaults(self, given: Mapping[str, object]) -> Mapping[str, object]:
        config = self.config
        if config.dropout:
            raise InputError("dropout does not apply to image models. Leave it out.")
        if config.image_channels == 2:
            raise InputError("image-channels must be 1 for grey or 3 for colour.")
        suited: dict[str, object] = {}
        if own := pretrained(config.model):
            suited = {"image-size": own.side, "image-channels": len(own.mean)}
            suited |= {"optimizer": "adamw", "learning-rate": own.learning_rate}
            suited["weight-decay"] = 0.01
        if config.model.startswith("hf:") and not has_weights(config.model[3:]):
            raise InputError(
                f"{config.model[3:]} has no safetensors weights. Save them with save_pretrained."
            )
        if "image-range" in given:
            Range.parse(config.image_range)
        elif config.dataset == self.site_dataset:
            suited["image-range"] = "auto"  # until the sites have answered
        elif config.dataset not in self.datasets:
            suited["image-range"] = str(folders.suited_range(_listing(config)) or Range())
        return suited


def _scale(config: Config) -> Range | None:
    return None if config.image_range == "auto" else Range.parse(config.image_range)


def _listing(config: Config, read: Callable[..., Listing] | None = None) -> Listing:
    by_site = isinstance(make_partition(config.partition), ByFolder)
    place = config.dataset, config.data_dir, target_of(config), config.encoding
    return (read or _shared_listing)(*place, by_site=by_site)


def _site_listing(site: Site) -> Listing:
    place = str(Path(site.data).absolute())
    return folders.listing_of(place, site.data_dir, target_of(site), site.encoding, partial=True)


def _save_for_hub(config: Config, learner: "Learner", folder: Path, classes: Sequence[str]) -> None:
    from fedthorn.tasks.images.libraries import save

    target: Any = learner.target
    save(learner.model, config.model[3:], config.image_size, folder, classes, target.problem_type)


# The runs of a comparison share these.
_shared_listing = lru_cache(maxsize=2)(folders.listing_of)
_own_images = lru_cache(maxsize=2)(folders.load)
