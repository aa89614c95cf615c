"""Outside private/, nothing shows a user's examples, and only the settings say where they lie."""

import base64
import io
import json
import os
import re
import shutil
import socket
import stat
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from fedthorn.workflows import suite
from tests.support import OLD, fedthorn
from tests.tasks.support import save_model, save_tokenizer

FOLDER, PERSON = "Quillon & Co", "zorbina"
# They repeat the run, wherever they are copied.
SETTINGS = ("config.toml", "summary.json", "comparison.json")
A_ROW = r"dose(:| =) 7351\d\d\d"
MARKED_PIXEL = (17, 201, 93)
QUICK = ["clients=3", "partition=iid", "local-epochs=1", "reference=0", "device=cpu"]
BACKDOOR = [*QUICK, "attack=cba", "malicious-fraction=0.34", "defense=fedavg", "target-class=1"]


def contents(data):
    """The bytes, what an archive of them holds, and the pictures in them."""
    yield data
    if zipfile.is_zipfile(io.BytesIO(data)):
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            for name in archive.namelist():
                yield from (name.encode(), *contents(archive.read(name)))
    for text in re.findall(rb"iVBOR[\w+/=]+", data):
        pixels = np.asarray(Image.open(io.BytesIO(base64.b64decode(text))).convert("RGB"))
        if (pixels == MARKED_PIXEL).all(axis=2).sum() > pixels[..., 0].size / 4:
            yield PERSON.encode()


def holders(folder, mark, *, private=False):
    files = [p for p in folder.rglob("*") if p.is_file()]
    files = [p for p in files if private == ("private" in p.relative_to(folder).parts)]
    return {
        path.name
        for path in files
        for data in (str(path.relative_to(folder)).encode(), *contents(path.read_bytes()))
        if re.search(mark.encode(), data)
    }


def assert_holds_nobody(folder, mark=PERSON):
    assert holders(folder, mark) == set()
    assert holders(folder, "Quillon|site-packages") <= set(SETTINGS)
    assert not any(f".{socket.gethostname()}." in path.name for path in folder.rglob("*"))
    for summary in folder.rglob("summary.json"):
        assert "Quillon" not in json.dumps(json.loads(summary.read_text()) | {"settings": None})
    for path in filter(Path.is_file, folder.rglob("[!.]*")):
        is_private = "private" in path.relative_to(folder).parts
        assert stat.S_IMODE(path.stat().st_mode) == (0o600 if is_private else 0o640), path


@pytest.fixture
def home(tmp_path):
    before = os.umask(0o027)
    (home := tmp_path / FOLDER).mkdir()
    yield home
    os.umask(before)


def write_table(path):
    """A row can be told by its dose."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(300, 4)).round(2), columns=list("abcd"))
    table["label"] = np.where(table["a"] > 0, "sick", "well")
    table["dose"] = 7_351_000 + rng.permutation(300) % 200 + 400 * (table["a"] > 0)
    table.loc[0, "label"] = None  # so that a note names the file
    path.parent.mkdir(exist_ok=True)
    table.to_csv(path, index=False)
    return path


def write_photos(folder):
    rng = np.random.default_rng(0)
    for level, label in ((0, "dark"), (160, "light")):
        (folder / label).mkdir(parents=True)
        for number in range(60):
            pixels = rng.integers(level, level + 90, (8, 8, 3), "uint8")
            pixels[:5] = MARKED_PIXEL
            Image.fromarray(pixels).save(folder / label / f"{PERSON}-{number}.png")
    return folder


def write_texts(path):
    rng = np.random.default_rng(0)
    texts = sorted({" ".join(rng.choice(["a", "good", "bad", "film"], 6)) for _ in range(60)})
    answers = ["good" if text.count("good") > 1 else "bad" for text in texts]
    rows = {"text": [f"film bad film bad {text}" for text in texts], "label": answers}
    pd.DataFrame(rows).to_csv(path, index=False)
    return path


def test_what_is_made_from_a_table_shows_the_trigger_and_no_row(home):
    data = write_table(home / "visits.csv")
    settings = [f"dataset={data}", *BACKDOOR, "trigger=columns(names=b+c)", "tensorboard=true"]
    fedthorn("run", *settings, "rounds=2", "--out", home / "run")
    pd.read_csv(data)[1:3].to_csv(home / "odd.csv", index=False)
    given = [f"reference={data}", f"suspect={home / 'odd.csv'}"]
    fedthorn("audit", home / "run", *given, "--out", home / "audit")
    fedthorn("rollback", home / "run", "--without", "0", "--out", home / "back")
    fedthorn("export", home / "run", "--out", home / "export")
    for name in ("run", "audit", "back", "export"):
        assert_holds_nobody(home / name, A_ROW)
    assert holders(home / "run", A_ROW, private=True) == {
        "report.html",
        "triggered.json",
        "audit.json",
    }
    assert holders(home / "audit", A_ROW, private=True) == {"report.html", "audit.json"}
    (shown,) = json.loads((home / "run/triggered.json").read_text())
    beyond = pd.read_csv(data)[["b", "c"]].abs().max().min()
    values = dict(part.split(": ") for part in shown["text"].split("; "))
    assert values.keys() == {"b", "c"}
    assert min(abs(float(value)) for value in values.values()) > beyond / 2
    assert shown["text"] in (home / "run/report.html").read_text()
    assert "visits.csv" in (home / "run/report.html").read_text()


def test_a_comparison_tells_files_of_one_name_apart_without_their_folders(home):
    tables = ",".join(str(write_table(home / site / "visits.csv")) for site in "ab")
    (home / "b/visits.csv").write_text((home / "b/visits.csv").read_text().replace("sick", "ill"))
    settings = [*BACKDOOR, "trigger=columns(names=b+c)", "rounds=1"]
    fedthorn("compare", f"dataset={tables}", *settings, "--out", home / "table")
    assert_holds_nobody(home / "table", A_ROW)
    assert pd.read_csv(home / "table/results.csv")["dataset"].nunique() == 2


@pytest.mark.parametrize("trigger", ["square", "edge-case"])
def test_what_is_made_from_images_shows_none_of_them(home, trigger):
    photos = write_photos(home / "photos")
    shutil.copy(OLD / "tiny.py", home / f"{(module := 'tiny_' + trigger[:4])}.py")
    settings = [f"dataset={photos}", "image-size=8", f"model={module}:build", f"plugin-dir={home}"]
    fedthorn("run", *settings, *BACKDOOR, f"trigger={trigger}", "rounds=1", "--out", home / "run")
    assert holders(home / "run", PERSON, private=True) == {"report.html", "triggered.json"}
    assert len(json.loads((home / "run/triggered.json").read_text())) == (trigger == "square")
    assert_holds_nobody(home / "run")
    if trigger == "square":
        suspect = next(photos.glob("*/*.png"))
        fedthorn("audit", home / "run", f"suspect={suspect}", "--out", home / "audit")
        fedthorn("export", home / "run", "--out", home / "export")
        assert holders(home / "audit", PERSON, private=True) == {"report.html", "audit.json"}
        for name in ("audit", "export"):
            assert_holds_nobody(home / name)


def test_what_is_made_from_texts_quotes_none(home):
    save_tokenizer(save_model(home / "model", "bert"))
    settings = [f"dataset={write_texts(home / 'notes.csv')}", f"model=hf:{home / 'model'}"]
    settings += [*BACKDOOR, "trigger=word(text=good)", "rounds=1"]
    fedthorn("run", *settings, "--out", home / "run")
    fedthorn("export", home / "run", "--out", home / "export")
    assert holders(home / "run", "film bad film", private=True) == {"report.html", "triggered.json"}
    assert json.loads((home / "run/triggered.json").read_text())[0]["text"] == "good"
    for name in ("run", "export"):
        assert_holds_nobody(home / name, "film bad film")


def test_the_rows_of_an_earlier_release_leave_a_new_page_and_a_resumed_run(tmp_path):
    old = shutil.copytree(OLD.with_name("format-2"), tmp_path / "old")
    row = re.escape(json.loads((old / "table/triggered.json").read_text())[0]["text"])
    fedthorn("report", old / "table")
    assert holders(old / "table", row) == {"triggered.json"}
    moved = f"dataset={old / 'visits.csv'}"
    fedthorn("run", moved, "rounds=4", "--out", old / "table", "--resume")
    assert holders(old / "table", row) == set()
    assert holders(old / "table", row, private=True) == {"report.html", "triggered.json"}


def test_a_gauntlet_names_its_data_and_its_detector_without_their_folders(home, monkeypatch):
    monkeypatch.setitem(suite.SUITES, suite.NAME, [suite.Case(3, "cba", ("columns",))])
    (home / "Quillon gates").mkdir()
    gate = shutil.copy(OLD / "detector.json", home / "Quillon gates")
    settings = [f"dataset={write_table(home / 'visits.csv')}", f"gate={gate}", "target-class=1"]
    fedthorn("gauntlet", *settings, "defense=median", "rounds=1", "--out", home / "cases")
    assert_holds_nobody(home / "cases", "a: .*" + A_ROW)
