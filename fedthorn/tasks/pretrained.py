"""A transformer's files on the Hub or on disk: its size and its tokenizer."""

import json
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedthorn.config.schema import Config
from fedthorn.errors import InputError, printable
from fedthorn.tasks.cache import cached
from fedthorn.tasks.examples import PADDING

_TOKENISED_AT_ONCE = 1000


def repository(model: str) -> str:
    return "distilbert/distilbert-base-uncased" if model == "distilbert" else model[3:]


def suited_learning_rate(config: Config) -> float:
    """5e-5 at BERT-base's width, and higher in proportion for narrower models."""
    sizes = _architecture(config.model)
    longest = sizes.get("max_position_embeddings") or sizes.get("n_positions") or config.max_tokens
    if config.max_tokens > longest:
        raise InputError(f"max-tokens can be {longest} at most for {config.model}.")
    names = ("hidden_size", "dim", "d_model", "n_embd")
    width = next((sizes[name] for name in names if name in sizes), 768)
    return float(f"{min(5e-5 * 768 / width, 1e-3):.2g}")


@lru_cache
def _architecture(model: str) -> dict[str, Any]:
    from huggingface_hub import hf_hub_download

    name = repository(model)
    try:
        local = Path(name) / "config.json"
        path = local if local.parent.is_dir() else Path(hf_hub_download(name, "config.json"))
        return dict(json.loads(path.read_text(encoding="utf-8")))
    except Exception as error:  # the library has no common base for its errors
        raise InputError(
            f"Cannot fetch the model {name}: {printable(error)} "
            "Check the name and the connection, or give a local copy as hf:FOLDER."
        ) from error


@lru_cache(maxsize=2)
def tokenizer(model: str) -> Any:
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(repository(model), trust_remote_code=False)


def word_tokens(model: str, word: str) -> list[int]:
    return list(tokenizer(model)(f" {word}", add_special_tokens=False)["input_ids"])


def tokenised(texts: NDArray[Any], model: str, max_tokens: int) -> NDArray[np.int32]:
    """Token ids, computed once and then read from the user's cache by every process."""

    def tokenise() -> NDArray[np.int32]:
        tokens = np.full((len(texts), max_tokens), PADDING, dtype=np.int32)
        for start in range(0, len(texts), _TOKENISED_AT_ONCE):
            batch = texts[start : start + _TOKENISED_AT_ONCE].tolist()
            encoded = tokenizer(model)(batch, truncation=True, max_length=max_tokens)
            for row, ids in enumerate(encoded["input_ids"], start):
                tokens[row, : len(ids)] = ids
        return tokens

    local_files = sorted(Path(repository(model)).glob("*"))  # a local tokenizer can be edited
    return cached(
        [model, max_tokens, *(f.stat().st_mtime_ns for f in local_files), *texts], tokenise
    )
