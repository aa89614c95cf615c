"""Using a run's model: from its folder alone, for each kind of data, and without fedthorn."""

import csv
import json
import pickletools
import re
import runpy
import shutil
import sys
import zipfile
from collections import Counter
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from fedthorn import InputError, load_model
from fedthorn.runs.folder import RunFolder
from fedthorn.tasks.federated_data import prepare
from fedthorn.tasks.learners import make_learner
from tests.data.support import write_shapes
from tests.deploy import support as sites_here
from tests.support import OLD, TINY, fedthorn, run_here
from tests.tasks.support import save_model, save_tokenizer

pytestmark = pytest.mark.usefixtures("in_this_process")

QUICK = {"rounds": 2, "defense": "fedavg", "reference": 0, "device": "cpu"}
# A spreadsheet would run the first, and must leave the second a number.
LABELS = ("=Cmd()", "-1")


def write_images(path, seed):
    write_shapes(path, ["bar", "dot", "post"], seed)
    (path / "bar").rename(path / "Bar")
    files = sorted(p for p in path.glob("*/[0-9]*"))
    return path, {file.relative_to(path).as_posix(): file.parent.name for file in files}


def write_rows(path, rows):
    pd.DataFrame(rows).to_csv(path := path.with_suffix(".csv"), index=False)
    return path, [row["label"] for row in rows]


def write_texts(path, seed):
    rng = np.random.default_rng(seed)
    texts = {" ".join(rng.choice(["a", "good", "bad", "film"], 6)): 0 for _ in range(60)}
    return write_rows(path, [{"text": t, "label": LABELS[t.count("good") > 1]} for t in texts])


def write_table(path, seed):
    rng = np.random.default_rng(seed)
    cases = zip(rng.normal(500, 90, 150).round(1), rng.choice(["a", "b", ""], 150), strict=True)
    rows = [
        {"dose": x, "ward": w, "label": LABELS[int(x + 99 * (w == "a") > 530)]} for x, w in cases
    ]
    return write_rows(path, rows)


KINDS = {
    "images": (write_images, {"image_size": 16}),
    "tables": (write_table, {}),
    "text": (write_texts, {"train_layers": 1, "learning_rate": 0.01}),
    "adapters": (write_texts, {"lora": 2, "learning_rate": 0.01}),
}


@dataclass
class Handed:
    """A run as it reaches another machine, and the test set that it was measured on."""

    kind: str
    run: Path
    inputs: Path
    truth: list | dict

    def accuracy(self, rows):
        labels = [row["label"].removeprefix("'") for row in rows]
        truth = [self.truth[row["file"]] for row in rows] if "file" in rows[0] else self.truth
        assert len(truth) == len(self.truth)
        return np.mean([ours == right for ours, right in zip(labels, truth, strict=True)])


def settings_of(kind, folder):
    write, settings = KINDS[kind]
    if write is write_texts:
        settings = settings | {"model": f"hf:{save_tokenizer(save_model(folder / 'bert', 'bert'))}"}
    return QUICK | settings


def handed_on(folder, home, to):
    run = shutil.copytree(folder.path, to, ignore=shutil.ignore_patterns("private", "checkpoints"))
    shutil.rmtree(home)
    return run


@pytest.fixture(params=KINDS)
def handed(request, tmp_path_factory):
    return deployed_run(request.param, tmp_path_factory.getbasetemp())


@cache
def deployed_run(kind, root):
    """A deployed server's own data is its test set, whole."""
    home, away, (write, _) = root / f"home-{kind}", root / f"away-{kind}", KINDS[kind]
    home.mkdir()
    sites = {name: {"data": str(write(home / name, n)[0])} for n, name in enumerate("ab", 1)}
    settings = settings_of(kind, home) | {"dataset": write(home / "test", 0)[0]}
    folder = sites_here.run(home, sites_here.Sites(sites), **settings)
    return Handed(kind, handed_on(folder, home, away / "run"), *write(away / "new", 0))


def predicted(run, inputs, out, *options):
    fedthorn("predict", run, inputs, "--out", out, *options)
    with out.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_a_moved_folder_predicts_with_the_runs_accuracy(handed, tmp_path):
    rows = predicted(handed.run, handed.inputs, tmp_path / "labels.csv")
    assert handed.accuracy(rows) == pytest.approx(RunFolder(handed.run).summary()["accuracy"])
    model = load_model(str(handed.run))
    labels = model.predict(str(handed.inputs))
    assert [row["label"] for row in rows] == [f"'{x}" if x[0] == "=" else x for x in labels]
    assert set(labels) == set(model.classes)
    assert all(1 / len(model.classes) <= float(row["confidence"]) <= 1 for row in rows)


def test_an_export_answers_alike_without_fedthorn_or_pickles(handed, tmp_path, monkeypatch):
    expected = load_model(handed.run).predict(handed.inputs)
    fedthorn("export", handed.run, "--out", out := tmp_path / "exported")
    for path in filter(Path.is_file, out.rglob("*")):
        assert not any(map(is_pickle, contents(path))), path
        assert str(Path.cwd()).encode() not in path.read_bytes(), path
    usage = re.findall(r"```python\n(.*?)```", (out / "README.md").read_text(), re.DOTALL)
    (tmp_path / "usage.py").write_text(*usage)
    if handed.kind == "images":
        given = [handed.inputs / name for name in handed.truth]
        for name in ("first.png", "second.jpg"):
            shutil.copy(given[0], out / name)
    else:
        given = shutil.copy(handed.inputs, out / "rows.csv")
    monkeypatch.chdir(out)
    monkeypatch.syspath_prepend(out)
    monkeypatch.delitem(sys.modules, "predict", raising=False)
    for name in [name for name in sys.modules if name.partition(".")[0] == "fedthorn"]:
        monkeypatch.setitem(sys.modules, name, None)
    names = runpy.run_path(tmp_path / "usage.py")
    if handed.kind in ("images", "tables"):
        assert Counter(names["predict"](given)) == Counter(expected)
    else:
        texts = list(pd.read_csv(given)["text"])
        assert names["predict"](texts) == expected
        answers = names["classify"](texts)
        assert [answer["label"] for answer in answers] == expected


def contents(path):
    if not zipfile.is_zipfile(path):
        return [path.read_bytes()]
    with zipfile.ZipFile(path) as archive:
        return list(map(archive.read, archive.namelist()))


def is_pickle(data):
    """Or an archive of them, as torch.save writes."""
    try:
        return data[:4] == b"PK\3\4" or (
            data[:1] == b"\x80" and any(list(pickletools.genops(data)))
        )
    except ValueError:
        return False


@pytest.mark.parametrize("kind", ["images", "tables", "text"])
def test_a_model_that_only_sites_had_data_for_predicts(kind, tmp_path):
    (home := tmp_path / "home").mkdir()
    write, _ = KINDS[kind]
    sites = {name: {"data": str(write(home / name, n)[0])} for n, name in enumerate("ab", 1)}
    settings = settings_of(kind, home) | {"dataset": f"site-{kind}", "local_epochs": 8}
    folder = sites_here.run(home, sites_here.Sites(sites), **settings)
    new = Handed(kind, handed_on(folder, home, tmp_path / "run"), *write(tmp_path / "new", 0))
    assert new.accuracy(predicted(new.run, new.inputs, tmp_path / "labels.csv")) > 0.8


@pytest.fixture(scope="module")
def table_run(tmp_path_factory):
    home = tmp_path_factory.mktemp("table")
    data, _ = write_table(home / "table", 0)
    return run_here(home / "run", dataset=data, clients=2, **QUICK), data


def test_new_rows_are_prepared_as_a_simulations_were(table_run):
    folder, path = table_run
    data = prepare(folder.config())
    learner = make_learner(folder.config(), data)  # it holds the final model
    numbers = zip(data.everything.labels, learner.logits(data.everything).argmax(1), strict=True)
    table = pd.read_csv(path)
    found = zip(table["label"], load_model(folder.path).predict(table), strict=True)
    assert Counter(found) == Counter((data.spellings[a], data.spellings[b]) for a, b in numbers)


@pytest.mark.parametrize("handed", ["tables", "text"], indirect=True)
def test_each_row_gets_its_own_answer_in_order_and_blank_ones_too(handed, tmp_path):
    table = pd.read_csv(handed.inputs).drop(columns="label").head(9)
    table.loc[[0, 4]] = None
    table.assign(note="").to_csv(path := tmp_path / "gaps.csv", index=False)
    model = load_model(handed.run)
    alone = [model.predict_columns(table[at : at + 1])["confidence"][0] for at in range(9)]
    rows = predicted(handed.run, path, tmp_path / "labels.csv")
    assert [float(row["confidence"]) for row in rows] == pytest.approx(alone, abs=1e-5)


@pytest.mark.parametrize("handed", ["text"], indirect=True)
def test_texts_may_lie_on_lines_or_under_another_header(handed, tmp_path):
    texts = ["good, good film", "", "a bad film"]
    (lines := tmp_path / "lines.txt").write_bytes("\r\n".join(texts).encode("utf-8-sig"))
    pd.DataFrame({"id": range(3), "Review": texts}).to_excel(book := tmp_path / "book.xlsx")
    expected = load_model(handed.run).predict_columns(texts)["confidence"]
    for path, *options in [(lines,), (book, "text-column=review")]:
        rows = predicted(handed.run, path, path.with_suffix(".csv"), *options)
        assert [float(row["confidence"]) for row in rows] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("handed", ["text"], indirect=True)
def test_a_text_is_read_the_same_whatever_lies_beside_it(handed, tmp_path):
    texts, model = (
        ["good café", "a film, text, bad", "a text", "Note: a bad film"],
        load_model(handed.run),
    )
    expected = model.predict_columns(texts)["confidence"]
    quoted = [f'"{text}"\t' for text in texts]
    files = {
        "lines.txt": ("cp1252", texts),
        "stray.tsv": ("utf-16", ["Text\tlabel", *quoted, '"good" film\t']),
        "rows.jsonl": ("latin-1", [json.dumps({"text": t}, ensure_ascii=False) for t in texts]),
    }
    for name, (encoding, lines) in files.items():
        (tmp_path / name).write_text("\n".join(lines), encoding)
        answers = model.predict_columns(tmp_path / name, encoding=encoding)
        assert answers["confidence"][:4] == pytest.approx(expected, abs=1e-5), name
    (joined := tmp_path / "joined.csv").write_text("text\ngood\ntext\nbad\n")
    with pytest.warns(UserWarning, match="A repeat of the header is left out, at line 3"):
        assert len(model.predict(joined)) == 2


def test_a_column_in_other_words_or_another_unit_is_named(table_run, tmp_path):
    (folder, data), out = table_run, tmp_path / "out.csv"
    assert "Warning" not in fedthorn("predict", folder.path, data, "--out", out)
    table = pd.read_csv(data)
    table.assign(dose=table.dose / 1000, ward="ward " + table.ward).to_csv(
        new := tmp_path / "a.csv"
    )
    said = fedthorn("predict", folder.path, new, "--out", out, "--force")
    assert re.search(r"'dose' has '0\.\d+', which is far from .* wrong for 1\d\d such row", said)
    assert re.search(r"'ward' has 'ward .', which the model does not know. It knows: a, b\.", said)


def test_no_file_of_the_users_is_lost(table_run, tmp_path):
    (folder, data), out = table_run, tmp_path / "mine.csv"
    out.write_text("mine")
    (unfit := tmp_path / "unfit.csv").write_text("age\n1\n")
    refused = {
        "add --force": ("predict", folder.path, data, "--out", out),
        "lacks the model's column": ("predict", folder.path, unfit, "--out", out, "--force"),
        "must name a new file": ("predict", folder.path, out, "--out", out, "--force"),
        "Cannot write to": ("predict", folder.path, data, "--out", out / "inside.csv"),
        "is not empty": ("export", folder.path, "--out", tmp_path),
        "such as run": ("predict", folder.path.parent, data, "--out", tmp_path / "new.csv"),
    }
    for message, arguments in refused.items():
        with pytest.raises(InputError, match=message):
            fedthorn(*arguments)
    assert (out.read_text(), set(tmp_path.iterdir())) == ("mine", {out, unfit})
    assert len(predicted(folder.path, data, out, "--force")) == 150


def test_a_changed_file_of_the_model_is_named(handed, tmp_path):
    run = shutil.copytree(handed.run, tmp_path / "run")
    for path in [run / "model.safetensors", *run.glob("model-files/*")]:
        path.write_bytes((sound := path.read_bytes())[:-1] + b"?")
        with pytest.raises(InputError, match=f"{path.name} is damaged"):
            load_model(run)
        assert [error.path for error in RunFolder(run).damage()] == [path]
        path.write_bytes(sound)


def test_a_released_run_predicts_with_the_code_that_its_user_names():
    run = RunFolder(OLD / "thorn")
    data = prepare(run.config())
    with pytest.raises(InputError, match="--model tiny:build --plugin-dir DIR"):
        load_model(run.path)
    labels = load_model(run.path, model="tiny:build", plugin_dir=OLD).predict(data.test.inputs)
    assert np.mean(np.array(labels) == data.test.labels.astype(str)) == run.summary()["accuracy"]


def test_own_code_runs_unasked_only_where_it_was_trained(tmp_path, monkeypatch):
    run = run_here(tmp_path / "run", rounds=1, **TINY).path
    assert load_model(run).classes == tuple("0123456789")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "another machine"))
    with pytest.raises(InputError, match="cannot ask for"):
        load_model(run)


@pytest.mark.parametrize(
    "name", ["planted:build", "planted.build", "torchvision.models:resnet.torch.hub.help", "vgg9"]
)
def test_a_folder_cannot_make_us_import_its_code(name, tmp_path, monkeypatch):
    run = shutil.copytree(OLD / "thorn", tmp_path / "run")
    (run / "planted.py").write_text("raise SystemExit")
    settings = (run / "config.toml").read_text().replace("tiny:build", name)
    (run / "config.toml").write_text(settings.replace('"/plugins"', json.dumps(str(run))))
    monkeypatch.chdir(run)
    with pytest.raises(InputError, match="does not fit" if name == "vgg9" else "cannot ask for"):
        load_model(run)
    assert str(run) not in sys.path
