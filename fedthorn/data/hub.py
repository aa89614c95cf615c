"""Models and datasets named `hf:...`, on the Hugging Face Hub or in a folder of its layout."""

import json
import os
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from fedthorn.data.cache import default_data_dir, private_shelf
from fedthorn.errors import InputError, printable

# How long the Hub may take to answer, where the cache has the model.
PATIENCE_SECONDS = 3
_WEIGHTS = ("model.safetensors", "model.safetensors.index.json")


def library() -> Any:
    """transformers, quiet, and kept from asking the Hub's service to convert a model's weights."""
    os.environ["DISABLE_SAFETENSORS_CONVERSION"] = "true"
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers


@lru_cache
def source(repository: str) -> str:
    """What to load a model from: its name, or its folder in the cache if the Hub does not answer.

    The libraries would try again and again for each file, even for one that the model never had.
    """
    if Path(repository).is_dir():
        return repository
    from huggingface_hub import get_hf_file_metadata, hf_hub_url, try_to_load_from_cache

    held = None
    try:
        copies = (try_to_load_from_cache(repository, name) for name in _WEIGHTS)
        if held := next((copy for copy in copies if isinstance(copy, str)), None):
            get_hf_file_metadata(hf_hub_url(repository, "config.json"), timeout=PATIENCE_SECONDS)
    except Exception:  # the library has no common base for its errors
        return str(Path(held).parent) if held else repository
    return repository


def model_path(repository: str, name: str) -> Path | None:
    """One of a model's files, fetched if need be. None if the model has no such file."""
    if (folder := Path(source(repository))).is_dir():
        return folder / name if (folder / name).is_file() else None
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(repository, name))
    except errors.RemoteEntryNotFoundError:
        return None
    except Exception as error:  # the library has no common base for its errors
        raise _unfetched(repository, error) from error


@lru_cache
def model_file(repository: str, name: str = "config.json") -> dict[str, Any]:
    """One of a model's JSON files. Any but config.json may be missing, and is then empty."""
    path = model_path(repository, name)
    if not path and name == "config.json":
        raise _unfetched(repository, "it has no config.json.")
    try:
        return dict(json.loads(path.read_bytes())) if path else {}
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"Cannot read {name} of {repository}: {printable(error)}.") from None


def _unfetched(repository: str, why: object) -> InputError:
    return InputError(
        f"Cannot fetch the model {repository}: {printable(why)} "
        "Check the name and the connection, or give a local copy as hf:FOLDER."
    )


def model_settings(repository: str, **changes: object) -> Any:
    """Its config.json as transformers reads it, with nothing that would run code from the Hub."""
    settings = library().AutoConfig.from_pretrained(
        source(repository), trust_remote_code=False, **changes
    )
    settings._attn_implementation = None  # the file could name a kernel to download
    return settings


def load_model(auto_class: str, repository: str, settings: Any) -> tuple[Any, dict[str, Any]]:
    """With its safetensors weights, and the library's report of those that were missing."""
    model, report = getattr(library(), auto_class).from_pretrained(
        source(repository),
        config=settings,
        dtype="float32",
        use_safetensors=True,
        use_kernels=False,
        ignore_mismatched_sizes=True,
        trust_remote_code=False,
        output_loading_info=True,
    )
    return model, report


def empty_model(auto_class: str, settings: Any) -> Any:
    """For a run's own weights to fill, so drawing random ones would be time lost."""
    builder = getattr(library(), auto_class)
    from transformers.initialization import no_init_weights

    with no_init_weights():
        model = builder.from_config(settings, dtype="float32", trust_remote_code=False)
    model.tie_weights()
    return model


def name_classes(settings: Any, classes: Sequence[str]) -> None:
    settings.id2label = dict(enumerate(classes))
    settings.label2id = {name: number for number, name in enumerate(classes)}


def with_names(feature: Any, cells: list[Any]) -> list[Any]:
    """A column of a dataset, with names for the numbers of its classes, also within lists."""
    if hasattr(feature, "feature"):
        return [cell and with_names(feature.feature, cell) for cell in cells]
    names = getattr(feature, "names", None)
    return list(map(dict(enumerate(names)).get, cells)) if names else cells


def suited_learning_rate(width: int) -> float:
    """AdamW's for a transformer: 5e-5 at BERT-base's width, and higher for narrower models."""
    return float(f"{min(5e-5 * 768 / width, 1e-3):.2g}")


def splits(dataset: str, data_dir: str | Path = "") -> dict[str, Any]:
    """The `datasets` library's splits of `hf:ORG/NAME[:SUBSET]`, a folder or a Parquet file."""
    folder = Path(data_dir or default_data_dir()).expanduser().resolve()
    return _splits(dataset.removeprefix("hf:"), folder)


@lru_cache(maxsize=4)
def _splits(name: str, data_dir: Path) -> dict[str, Any]:
    import datasets
    import pandas

    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # it would report even a local folder's use
    repository, _, subset = (name, "", "") if os.path.exists(name) else name.partition(":")  # noqa: PTH110
    try:
        place = Path(repository)
        cache = str(private_shelf("prepared") if place.exists() else data_dir / "huggingface")
        if place.is_file():
            return {"train": datasets.Dataset.from_parquet(repository, cache_dir=cache)}
        if is_saved_dataset(place):
            saved = datasets.load_from_disk(repository)
            return dict(saved) if isinstance(saved, dict) else {"train": saved}
        # The library takes pandas 3's own strings for no strings, in an image folder's metadata.
        with pandas.option_context("future.infer_string", False):
            return dict(datasets.load_dataset(repository, subset or None, cache_dir=cache))
    except Exception as error:  # the library has no common base for its errors
        raise InputError(
            f"Cannot load the dataset {name}: {printable(error.__cause__ or error, 300)} "
            "Check the name and the connection, or give the path of a local file."
        ) from error


def is_saved_dataset(folder: Path) -> bool:
    """Whether `save_to_disk` wrote it."""
    one_split = (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()
    return one_split or (folder / "dataset_dict.json").is_file()
