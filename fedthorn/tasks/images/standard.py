"""The standard image datasets: read from `data-dir` if they are there, else downloaded to it."""

import gzip
import math
import zlib
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedthorn.errors import InputError, printable
from fedthorn.tasks.examples import Examples, Source

DIGITS = tuple("0123456789")
CLASSES = {
    "fashion-mnist": (
        *("T-shirt", "trouser", "pullover", "dress", "coat"),
        *("sandal", "shirt", "sneaker", "bag", "ankle boot"),
    ),
    "cifar10": (
        *("airplane", "automobile", "bird", "cat", "deer"),
        *("dog", "frog", "horse", "ship", "truck"),
    ),
}
# The two sets use the same file names, so their first labels tell them apart.
_FIRST_LABELS = {
    "MNIST": [5, 0, 4, 1, 9, 2, 1, 3, 1, 4],
    "FashionMNIST": [9, 0, 0, 3, 0, 2, 7, 2, 5, 5],
}


@lru_cache(maxsize=2)
def load(dataset: str, folder: Path) -> Source:
    try:
        train, *test = LOADERS[dataset](folder)
    except InputError:
        raise
    except (OSError, EOFError, KeyError, ValueError, RuntimeError, zlib.error) as error:
        raise InputError(
            f"Cannot read {dataset} from {folder}, nor download it there: "
            f"{printable(error)}. Point data-dir at a folder that holds its files."
        ) from error
    for part in (train, *test):
        if len(part.inputs) != len(part.labels) or not np.isin(part.labels, range(10)).all():
            raise InputError(f"The images and labels of {dataset} in {folder} do not match.")
    return Source(
        np.concatenate([part.inputs for part in (train, *test)]),
        np.concatenate([part.labels for part in (train, *test)]).astype(np.int64),
        CLASSES.get(dataset, DIGITS),
        test_rows=sum(map(len, test)),
    )


def _digits(folder: Path) -> list[Examples]:
    # scikit-learn's own file, without the seconds that importing the library takes.
    path = distribution("scikit-learn").locate_file("sklearn/datasets/data/digits.csv.gz")
    table = np.loadtxt(str(path), delimiter=",")
    pixels = np.rint(table[:, :-1] * 255 / 16).astype(np.uint8)
    return [Examples(pixels.reshape(-1, 1, 8, 8), table[:, -1].astype(np.int64))]


def _idx_set(torchvision_name: str, folder: Path) -> list[Examples]:
    parts = ("images-idx3-ubyte", "labels-idx1-ubyte")
    names = [f"{split}-{part}" for split in ("train", "t10k") for part in parts]
    short_name = "mnist" if torchvision_name == "MNIST" else "fashion-mnist"
    places = [folder / torchvision_name / "raw", folder / short_name, folder]
    if not _find(names, places):
        _torchvision(torchvision_name)(folder, download=True)
    train_images, train_labels, test_images, test_labels = map(_read_idx, _find(names, places))
    for other, first_labels in _FIRST_LABELS.items():
        if other != torchvision_name and train_labels[:10].tolist() == first_labels:
            raise InputError(f"The files in {folder} are {other}, not {torchvision_name}.")
    return [
        Examples(train_images[:, None], train_labels),
        Examples(test_images[:, None], test_labels),
    ]


def _read_idx(path: Path) -> NDArray[Any]:
    data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    if len(data) > 4 and data[:3] == b"\0\0\x08":
        shape = np.frombuffer(data, ">u4", count=data[3], offset=4).tolist()
        values = np.frombuffer(data, np.uint8, offset=4 + 4 * len(shape))
        if values.size == math.prod(shape):
            return values.reshape(shape)
    raise InputError(f"{path} is cut short or is not an IDX file. Fetch it again.")


def _svhn(folder: Path) -> list[Examples]:
    from scipy.io import loadmat
    from scipy.io.matlab import MatReadError

    names, places = ["train_32x32.mat", "test_32x32.mat"], [folder / "svhn", folder]
    if not _find(names, places):
        for split in ("train", "test"):
            _torchvision("SVHN")(folder, split=split, download=True)
    try:
        tables = [loadmat(path) for path in _find(names, places)]
    except MatReadError as error:
        raise ValueError(error) from error
    # The files give the digit 0 the label 10.
    return [Examples(t["X"].transpose(3, 2, 0, 1), t["y"].ravel() % 10) for t in tables]


def _cifar10(folder: Path) -> list[Examples]:
    names = [*(f"data_batch_{number}.bin" for number in range(1, 6)), "test_batch.bin"]
    if files := _find(names, [folder / "cifar-10-batches-bin", folder]):
        batches = [np.fromfile(path, np.uint8).reshape(-1, 3073) for path in files]
        splits = np.concatenate(batches[:-1]), batches[-1]
        return [Examples(s[:, 1:].reshape(-1, 3, 32, 32), s[:, 0].astype(np.int64)) for s in splits]
    # torchvision opens these pickles only if their checksums are the published ones.
    sets = [_torchvision("CIFAR10")(folder, train=train, download=True) for train in (True, False)]
    return [Examples(s.data.transpose(0, 3, 1, 2), np.array(s.targets)) for s in sets]


def _find(names: Sequence[str], places: Sequence[Path]) -> list[Path]:
    """The files, gzipped or not, from the first place that has them all."""
    for place in places:
        spellings = [(place / name, place / f"{name}.gz") for name in names]
        found = [plain if plain.is_file() else gzipped for plain, gzipped in spellings]
        if all(path.is_file() for path in found):
            return found
    return []


def _torchvision(name: str) -> Any:
    from torchvision import datasets

    return getattr(datasets, name)


LOADERS: dict[str, Callable[[Path], list[Examples]]] = {
    "digits": _digits,
    "mnist": partial(_idx_set, "MNIST"),
    "fashion-mnist": partial(_idx_set, "FashionMNIST"),
    "svhn": _svhn,
    "cifar10": _cifar10,
}
