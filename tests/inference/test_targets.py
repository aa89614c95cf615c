"""A number and several labels, from a run of each kind of input to its export."""

import runpy

import numpy as np
import pandas
import pytest
import torch
import transformers
from PIL import Image
from sklearn import metrics

from fedthorn import InputError, load_model
from tests.support import ROOT, config, fedthorn, model_bytes, run_here
from tests.tasks.support import save_model, save_tokenizer
from tests.tasks.tables.support import saved

stays = runpy.run_path(ROOT / "examples/stays.py")["stays"]
NEW = stays(400, seed=1)
TABLES = {
    "number": {"label_column": "days", "drop_columns": "complications"},
    "labels": {"label_column": "complications", "drop_columns": "days"},
}
QUICK = {"clients": 2, "partition": "iid", "defense": "fedavg", "device": "cpu"}
PRETRAINED = {"rounds": 1, "group_column": "none", "reference": 50, **QUICK}


@pytest.fixture(scope="module", params=TABLES)
def table(request, tmp_path_factory):
    path = saved(tmp_path_factory.mktemp("stays") / "stays.csv", stays(1500))
    return {"dataset": path, "target": request.param, **TABLES[request.param], **QUICK}


@pytest.fixture(scope="module")
def run(table, tmp_path_factory):
    return run_here(tmp_path_factory.mktemp("run"), rounds=2, **table)


def assert_same_answers(found, expected):
    assert list(found) == [name for name in expected if name != "file"]
    for name, values in found.items():
        is_measured = isinstance(values[0], float)
        assert values == (pytest.approx(expected[name], 1e-3) if is_measured else expected[name])


def exported(run, out, inputs, *options):
    fedthorn("export", run.path, "--out", out, *options)
    answers = load_model(run.path, unchecked=bool(options)).predict_columns(inputs)
    assert_same_answers(runpy.run_path(out / "predict.py")["predict_columns"](inputs), answers)
    return answers


def test_a_table_is_answered_in_the_users_terms(run, table, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path / "checked")
    new, summary = saved(tmp_path / "new.csv", NEW), run.summary()
    fedthorn("predict", run.path, new, "--out", tmp_path / "out.csv")
    written = pandas.read_csv(tmp_path / "out.csv", keep_default_na=False)
    assert (summary["accuracy"], summary["target"]) == (None, table["target"])
    if table["target"] == "number":
        assert list(written) == ["value", "overruled"]
        assert metrics.r2_score(NEW.days, written.value) > 0.65
        error = metrics.mean_absolute_error(NEW.days, written.value)
        assert summary["mae"] == pytest.approx(error, rel=0.2)
    else:
        said, true = (own.str.get_dummies() for own in (written.label, NEW.complications))
        names = summary["classes"]
        assert metrics.f1_score(true[names], said[names], average="micro") > 0.6
    exported(run, tmp_path / "checked", str(new))
    exported(run, tmp_path / "plain", str(new), "--unchecked")


def test_a_resumed_run_gives_the_same_model(run, table, tmp_path):
    run_here(tmp_path, rounds=1, second_opinion="off", **table)
    resumed = run_here(tmp_path, rounds=2, second_opinion="off", **table)
    assert model_bytes(resumed) == model_bytes(run)


def test_init_keeps_the_target_and_its_scale(run, table, tmp_path):
    longer = saved(tmp_path / "a.csv", NEW.assign(days=NEW.days + 20))
    settings = table | {"dataset": longer, "init": run.path, "target": "auto"}
    later, earlier = config(**settings), run.config()
    assert (later.target, later.target_scale) == (earlier.target, earlier.target_scale)
    with pytest.raises(InputError, match=f"trained with target={table['target']}"):
        config(**settings | {"target": "class"})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "target", "lora"),
    [("bert", "number", 2), ("bert", "labels", 0), ("gpt2", "number", 0)],
)
def test_a_text_model_says_what_it_answers_also_to_transformers(tmp_path, kind, target, lora):
    rng = np.random.default_rng(0)
    texts = [" ".join(rng.choice(["a", "good", "bad", "film"], 7)) for _ in range(200)]
    labels = {
        "number": [500 + 30 * text.count("good") for text in texts],
        "labels": ["|".join(text.split()[:2]) for text in texts],
    }
    path = saved(tmp_path / "a.csv", pandas.DataFrame({"text": texts, "label": labels[target]}))
    model = f"hf:{save_tokenizer(save_model(tmp_path / 'model', kind))}"
    settings = {"dataset": path, "model": model, "target": target, "lora": lora}
    run = run_here(tmp_path / "run", **settings, **PRETRAINED)
    assert "overruled" in exported(run, tmp_path / "checked", texts[:5])
    exported(run, tmp_path / "out", texts[:5], "--unchecked")
    theirs = transformers.pipeline("text-classification", str(tmp_path / "out"), top_k=None)
    scores = {one["label"]: one["score"] for one in theirs(texts[:1])[0]}
    ours = load_model(run.path, unchecked=True)
    if target == "labels":
        chances = ours.predict_columns(texts[:1], probabilities=True)
        expected = {name: chances[f"probability_{name}"][0] for name in ours.classes}
    elif kind == "bert":
        expected = {"value": ours.predict(texts[:1])[0]}
    else:  # its head has no bias to hold the centre
        centre, spread = map(float, run.config().target_scale.split(","))
        scaled = (ours.predict(texts[:1])[0] - centre) / spread
        expected = {f"(value - {centre:g}) / {spread:g}": scaled}
    assert scores == pytest.approx(expected, abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "label_column"), [("small-cnn", "light"), ("small-cnn", "top,left"), ("vit", "light")]
)
def test_images_take_their_labels_from_their_metadata(tmp_path, model, label_column):
    (folder := tmp_path / "images").mkdir()
    rng = np.random.default_rng(0)
    top, left = rng.random((2, 200)) < 0.5
    pixels = rng.integers(0, rng.integers(20, 150, (200, 1, 1)), (200, 16, 16), np.uint8)
    frame = pandas.DataFrame({"light": pixels.mean(axis=(1, 2)), "top": top, "left": left})
    pixels[top, :3] = pixels[left, :, :3] = 255
    files = [folder / f"{at}.png" for at in range(200)]
    for file, image in zip(files, pixels, strict=True):
        Image.fromarray(image).save(file)
    saved(folder / "metadata.csv", frame.assign(file_name=[file.name for file in files]))
    settings = {"rounds": 4, "learning_rate": 0.005}
    if model == "vit":
        sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        torch.manual_seed(0)
        vit = transformers.ViTConfig(image_size=16, patch_size=8, intermediate_size=16, **sizes)
        transformers.ViTModel(vit).save_pretrained(tmp_path / "vit")
        transformers.ViTImageProcessor(size=16).save_pretrained(tmp_path / "vit")
        settings = {"model": f"hf:{tmp_path / 'vit'}"}
    data = {"dataset": folder, "label_column": label_column, "image_size": 16}
    run = run_here(tmp_path / "run", **data, **PRETRAINED | settings)
    answers = exported(run, tmp_path / "out", files[:40], "--unchecked")
    if model == "vit":
        assert np.mean(answers["value"]) == pytest.approx(frame.light.mean(), rel=0.3)
    elif label_column == "light":
        assert metrics.r2_score(frame.light[:40], answers["value"]) > 0.6
    else:
        assert np.mean(["top" in label for label in answers["label"]] == top[:40]) > 0.9
