"""What one would write to predict without fedthorn: python predict.py KIND RUN EXPORT INPUT OUT

Each loop reads the files, prepares them, runs the same weights, and gives the same answers.
"""

import csv
import json
import sys
import tomllib
from collections.abc import Iterator
from itertools import compress
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from torch import nn

from benchmarks.tasks.plain.networks import Binned, Signals, perceptron

Answers = Iterator[tuple[object, ...]]


def images(run: Path, export: Path, folder: Path) -> Answers:
    def block(inputs: int, outputs: int) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, 3, 2, 1), nn.BatchNorm2d(outputs), nn.ReLU()]

    classes = json.loads((export / "classes.json").read_bytes())
    head = [nn.Flatten(), nn.Linear(2048, 64), nn.ReLU(), nn.Linear(64, len(classes))]
    model = nn.Sequential(*block(3, 16), *block(16, 32), *head).eval()
    names = {"conv1": 0, "norm1": 1, "conv2": 3, "norm2": 4, "linear1": 7, "output": 9}
    _load(model, run, names)
    for pixels in _pixels(folder):
        yield from _labelled(model(pixels), classes)


def pretrained(run: Path, export: Path, folder: Path) -> Answers:
    import timm

    model = timm.create_model(f"local-dir:{export}", pretrained=True).eval()
    classes = json.loads((export / "classes.json").read_bytes())
    mean, std = (torch.tensor(model.pretrained_cfg[key])[:, None, None] for key in ("mean", "std"))
    for pixels in _pixels(folder):
        yield from _labelled(model((pixels - mean) / std), classes)


def table(run: Path, export: Path, file: Path) -> Answers:
    classes = json.loads((export / "classes.json").read_bytes())
    for outputs in _table_outputs(run, export, file, len(classes), is_binned=False):
        yield from _labelled(outputs, classes)


def rare(run: Path, export: Path, file: Path) -> Answers:
    classes = json.loads((export / "classes.json").read_bytes())
    prior = torch.tensor(json.loads((export / "answers.json").read_bytes())["log_prior"])
    for outputs in _table_outputs(run, export, file, len(classes), is_binned=False):
        chosen = outputs.argmax(dim=1, keepdim=True)
        chances = (outputs + prior).softmax(dim=1).gather(1, chosen)[:, 0].tolist()
        yield from zip([classes[n] for n in chosen[:, 0].tolist()], chances, strict=True)


def number(run: Path, export: Path, file: Path) -> Answers:
    scale = tomllib.loads((run / "config.toml").read_text())["target-scale"]
    centre, spread = map(float, scale.split(","))
    for outputs in _table_outputs(run, export, file, 1, is_binned=True):
        yield from zip((outputs[:, 0] * spread + centre).tolist())


def labels(run: Path, export: Path, file: Path) -> Answers:
    names = json.loads((export / "classes.json").read_bytes())
    for outputs in _table_outputs(run, export, file, len(names), is_binned=True):
        given = ["|".join(compress(names, row)) for row in (outputs > 0).tolist()]
        yield from zip(given, outputs.abs().amin(dim=1).sigmoid().tolist(), strict=True)


def signals(run: Path, export: Path, file: Path) -> Answers:
    classes = json.loads((export / "classes.json").read_bytes())
    schema = json.loads((export / "arrays.json").read_bytes())
    centres, spreads = (torch.tensor(schema[key])[:, None] for key in ("centres", "spreads"))
    (model := Signals(len(classes)).eval()).load_state_dict(load_file(run / "model.safetensors"))
    for batch in torch.from_numpy(np.load(file)["inputs"]).split(512):
        yield from _labelled(model((batch - centres) / spreads), classes)


def _table_outputs(
    run: Path, export: Path, file: Path, outputs: int, *, is_binned: bool
) -> Iterator[torch.Tensor]:
    import pandas

    rows, numbers, flags = pandas.read_csv(file), [], []
    for column in json.loads((export / "columns.json").read_bytes())["columns"]:
        values = rows[column["name"]]
        if column["kind"] == "date":
            values = (pandas.to_datetime(values) - pandas.Timestamp(0)).dt.days
        if column["kind"] == "category":
            values = values.astype("category").cat.rename_categories(str.lower)
        else:
            scaled = (values.to_numpy(float) - column["centre"]) / column["spread"]
            inner = scaled.clip(-3, 3)
            numbers.append(np.nan_to_num(inner + np.arcsinh(scaled - inner)))
        read = str if column["kind"] == "category" else float
        flags += [values == read(name) if name else values.isna() for name in column["categories"]]
    inputs = torch.from_numpy(np.stack([*numbers, *flags], axis=1, dtype=np.float32))
    widen = Binned(list(range(len(numbers)))) if is_binned else nn.Identity()
    model = perceptron(widen(inputs[:1]).shape[1], outputs)
    _load(model, run, {"hidden.0": 0, "hidden.1": 2, "output": 4})
    return (model(widen(batch)) for batch in inputs.split(4096))


def classifier(run: Path, export: Path, file: Path) -> Answers:
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    words = AutoTokenizer.from_pretrained(export)
    model = AutoModelForSequenceClassification.from_pretrained(export).eval()
    for batch in _batches(file, "text", 32):
        tokens = words(batch, truncation=True, padding=True, return_tensors="pt")
        yield from _labelled(model(**tokens).logits, list(model.config.id2label.values()))


def generation(run: Path, export: Path, file: Path) -> Answers:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    words = AutoTokenizer.from_pretrained(export)
    model = AutoModelForCausalLM.from_pretrained(export).eval()
    for batch in _batches(file, "question", 16):
        chats = [[{"role": "user", "content": prompt}] for prompt in batch]
        tokens = words.apply_chat_template(
            chats, add_generation_prompt=True, padding=True, return_tensors="pt"
        )
        written = model.generate(**tokens, do_sample=False)[:, tokens["input_ids"].shape[1] :]
        yield from ((one.strip(),) for one in words.batch_decode(written, skip_special_tokens=True))


def _load(model: nn.Module, run: Path, positions: dict[str, int]) -> None:
    named = ((*k.rsplit(".", 1), v) for k, v in load_file(run / "model.safetensors").items())
    model.load_state_dict({f"{positions[layer]}.{part}": array for layer, part, array in named})


def _pixels(folder: Path) -> Iterator[torch.Tensor]:
    from PIL import Image

    files = sorted(folder.rglob("*.jpg"))
    for start in range(0, len(files), 128):
        opened = (Image.open(file).convert("RGB") for file in files[start : start + 128])
        pixels = np.stack([np.asarray(image.resize((32, 32))) for image in opened])
        yield torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255


def _labelled(logits: torch.Tensor, classes: list[str]) -> Answers:
    confidences, numbers = logits.softmax(dim=1).max(dim=1)
    return zip([classes[n] for n in numbers.tolist()], confidences.tolist(), strict=True)


def _batches(file: Path, column: str, size: int) -> Iterator[list[str]]:
    with file.open(newline="", encoding="utf-8") as opened:
        texts = [row[column] for row in csv.DictReader(opened)]
    return (texts[start : start + size] for start in range(0, len(texts), size))


LOOPS = {
    loop.__name__: loop
    for loop in (table, rare, number, labels, signals, images, pretrained, classifier, generation)
}

if __name__ == "__main__":
    *places, out = map(Path, sys.argv[2:])
    with torch.no_grad(), out.open("w", newline="", encoding="utf-8") as written:
        csv.writer(written).writerows(LOOPS[sys.argv[1]](*places))
