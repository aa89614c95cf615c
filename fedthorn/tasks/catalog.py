"""The names of datasets and models, and where each dataset comes from. Quick to import."""

from functools import lru_cache
from pathlib import Path

from platformdirs import user_cache_path

from fedthorn.config.schema import Config
from fedthorn.config.specs import is_plugin
from fedthorn.errors import InputError, unknown
from fedthorn.tasks import images
from fedthorn.tasks.examples import Source

DATASETS = {
    "digits": "1,797 images of 8x8, embedded",
    "mnist": "70,000 handwritten digits of 28x28",
    "fashion-mnist": "70,000 images of clothes, 28x28",
    "svhn": "99,289 colour images of house numbers, 32x32",
    "cifar10": "60,000 colour images, 32x32",
    "imdb": "50,000 film reviews, positive or negative",
}
# In a deployment where the server has no data at all.
AT_SITES = {
    "site-images": "Each deployed site's own images; the sites also evaluate",
    "site-text": "Each deployed site's own text; the sites also evaluate",
}
IMAGE_MODELS = {
    "small-cnn": "Two convolutions and two linear layers; 106k parameters at 28x28",
    "cnn": "The FedDLAD paper's CNN for the dataset: one of the next two",
    "cnn-mnist": "Five padded convolutions and two linear layers",
    "cnn-fashion": "Five unpadded convolutions and four linear layers; 2.1M parameters",
    "vgg9": "VGG-9 with BatchNorm",
    "paper": "The FedDLAD paper's model for the dataset: vgg9 for colour images, else cnn",
}
TEXT_MODELS = {"distilbert": "distilbert/distilbert-base-uncased, 67M parameters"}


def dataset_name(given: str) -> str:
    """A standard name, `hf:...`, or an absolute path."""
    plain = given.lower().replace("_", "-").replace("cifar-10", "cifar10")
    if plain in DATASETS | AT_SITES:
        return plain
    if given.startswith("hf:"):
        return _hub_name(given)
    path = Path(given).expanduser()
    if path.exists():
        return str(path.resolve())
    if path.suffix or len(path.parts) > 1:
        raise InputError(f"The dataset {path.resolve()} does not exist.")
    raise unknown("dataset", given, [*DATASETS, *AT_SITES, "hf:ORG/NAME", "a path"])


def model_name(given: str, dataset: str) -> str:
    name = _hub_name(given) if given.startswith("hf:") else given
    if is_plugin(name):
        if is_text(dataset):
            raise InputError("A text model must be distilbert, hf:ORG/NAME or hf:FOLDER.")
        return name
    if not name.startswith("hf:"):
        name = name.lower().replace("_", "-").replace("vgg-9", "vgg9")
        if name not in IMAGE_MODELS | TEXT_MODELS:
            raise unknown("model", given, [*IMAGE_MODELS, *TEXT_MODELS, "hf:ORG/NAME"])
    if (name in IMAGE_MODELS) == is_text(dataset):
        kind, suited = ("text", "distilbert") if is_text(dataset) else ("images", "small-cnn")
        raise InputError(
            f"The model '{given}' cannot read {dataset}, which is {kind}. Try {suited}."
        )
    if name == "paper" and dataset in ("svhn", "cifar10"):
        return "vgg9"
    if name in ("cnn", "paper"):
        return "cnn-fashion" if dataset == "fashion-mnist" else "cnn-mnist"
    return name


def _hub_name(given: str) -> str:
    folder = Path(given[3:]).expanduser()
    return f"hf:{folder.resolve()}" if given[3:] and folder.is_dir() else given


def is_text(dataset: str) -> bool:
    if is_path(dataset):
        return not Path(dataset).is_dir()
    return dataset not in (*images.LOADERS, "site-images")


def is_path(dataset: str) -> bool:
    return Path(dataset).is_absolute()


def default_data_dir() -> Path:
    return user_cache_path("fedthorn") / "data"


def class_names(config: Config) -> tuple[str, ...]:
    if config.dataset in images.LOADERS:
        return images.CLASSES.get(config.dataset, images.DIGITS)
    if len(classes := load_source(config).classes) < 2:
        raise InputError(f"{config.dataset} needs at least two classes, and has one.")
    return classes


def load_source(config: Config) -> Source:
    if config.dataset in AT_SITES:
        raise InputError(f"dataset={config.dataset} needs deployed sites: add --superlink NAME.")
    columns = config.text_column, config.label_column
    shape = config.image_size, config.image_channels
    return _load(config.dataset, Path(config.data_dir), columns, shape)


@lru_cache(maxsize=2)
def _load(dataset: str, data_dir: Path, columns: tuple[str, str], shape: tuple[int, int]) -> Source:
    if dataset in images.LOADERS:
        return images.load(dataset, data_dir)
    from fedthorn.tasks import folders, texts

    if is_text(dataset):
        return texts.load(dataset, data_dir, *columns)
    return folders.load(Path(dataset), *shape)
