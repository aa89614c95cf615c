"""Label each line of a UTF-8 text file: python predict.py FILE [--overruled]

From Python, `predict(texts)` gives the labels. fedthorn is not needed: it copies this file beside
an exported model, and read the training texts with the same `token_ids` and `mean_state`.
"""

import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

PUBLIC_MODEL, CHECK = "public-model", "check.pt2"


def token_ids(encode: Any, texts: list[str], max_tokens: int) -> list[list[int]]:
    """Some vocabularies read "</s>" in a text as their end token, even when told to split it."""
    encoded = encode(texts, truncation=True, max_length=max_tokens, return_special_tokens_mask=True)
    unknown = encode.unk_token_id
    special = set(encode.all_special_ids) - {unknown}
    rows = (
        (unknown if at in special and not framing else at for at, framing in zip(*row, strict=True))
        for row in zip(encoded["input_ids"], encoded["special_tokens_mask"], strict=True)
    )
    return [[at for at in row if at is not None] or [unknown or 0] for row in rows]


def mean_state(classifier: Any, attention_mask: Any, input_ids: Any) -> Any:
    """The mean over a text's tokens, and over the states of all layers."""
    model = classifier.base_model
    body = model.get_encoder() if model.config.is_encoder_decoder else model
    states = body(input_ids=input_ids, attention_mask=attention_mask, output_hidden_states=True)
    first, shares = states.hidden_states[0], attention_mask / attention_mask.sum(1, True)
    # Some models shorten the text in their upper layers, or change its width.
    alike = [shares[:, None] @ own for own in states.hidden_states if own.shape == first.shape]
    return sum(alike[1:], alike[0])[:, 0] / len(alike)


class ExportedModel:
    def __init__(self, folder: Path, *, checked: bool) -> None:
        import torch
        from transformers import AutoModelForSequenceClassification, AutoTokenizer

        load = AutoModelForSequenceClassification.from_pretrained
        self._words, self.checked = AutoTokenizer.from_pretrained(folder), checked
        self._model = load(folder).eval()
        if checked:
            self._public = load(folder / PUBLIC_MODEL).eval()
            self._check = torch.export.load(folder / CHECK).module()

    def given(self, arguments: list[str]) -> list[Path]:
        return [Path(arguments[0])] if len(arguments) == 1 else []

    def outputs(self, texts: Path | str | Iterable[str]) -> Iterator[Any]:
        """One text at a time, since padding changes the answers of some models."""
        import torch

        if isinstance(texts, Path):
            with texts.open(encoding="utf-8-sig") as file:
                texts = list(file)
        for text in [texts] if isinstance(texts, str) else texts:
            tidy = unicodedata.normalize("NFC", text.replace("\r\n", "\n").replace("\r", "\n"))
            ids = torch.tensor(token_ids(self._words, [tidy.strip()], self._words.model_max_length))
            fed = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
            logits = self._model(**fed).logits
            yield self._check(mean_state(self._public, **fed), logits) if self.checked else logits
