"""Hugging Face's layouts, sets too large to hold, and new images for a trained model."""

import csv
import runpy
import tracemalloc

import datasets
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from fedthorn import InputError, load_model
from fedthorn.cli.model import export
from fedthorn.config.site import Site
from fedthorn.data import lazy_array
from fedthorn.data.cache import private_shelf
from fedthorn.data.readers.images import pixels as decoding
from fedthorn.data.readers.images.new_images import new_inputs
from fedthorn.launch.preflight import preflight
from fedthorn.tasks.catalog import load_raw_data, task_of
from fedthorn.tasks.federated_data import prepare
from fedthorn.tasks.site_data import prepare_site, site_labels
from tests.data.support import write, write_shapes
from tests.support import config, model_bytes, run_here

PIXELS = np.random.default_rng(0).integers(0, 256, (12, 8, 8, 3), "uint8")
LABELS = [0, 1] * 6
ROWS = {"train": slice(8), "validation": slice(8, 12)}


def table(rows, labels=LABELS, **more):
    features = {"img": datasets.Image(), "labels": datasets.ClassLabel(names=["Dog", "Cat"])}
    columns = {"img": [Image.fromarray(one) for one in PIXELS[rows]], "labels": labels[rows]}
    made = datasets.Dataset.from_dict(columns, features=datasets.Features(features))
    for name, value in more.items():
        made = made.add_column(name, [value] * len(made))
    return made


def as_shards(folder):
    for name, rows in ROWS.items():
        table(rows).to_parquet(folder / "data" / f"{name}-00000-of-00001.parquet")
    table(slice(2), [-1, -1]).to_parquet(folder / "data" / "test-00000-of-00001.parquet")


def as_saved(folder):
    datasets.DatasetDict({name: table(rows) for name, rows in ROWS.items()}).save_to_disk(folder)


def as_metadata(folder):
    for name, rows in ROWS.items():
        (folder / name).mkdir()
        with (folder / name / "metadata.csv").open("w") as file:
            csv.writer(file).writerow(["file_name", "Label"])
            for row in range(12)[rows]:
                Image.fromarray(PIXELS[row]).save(folder / name / f"{row:02}.png")
                csv.writer(file).writerow([f"{row:02}.png", ["Dog", "Cat", "dog ", "CAT"][row % 4]])


@pytest.mark.parametrize("prefix", ["", "hf:"])
@pytest.mark.parametrize("layout", [as_shards, as_saved, as_metadata])
def test_each_layout_gives_the_same_images_and_labels(tmp_path, layout, prefix):
    layout(tmp_path)
    files = sorted(tmp_path.rglob("*"))
    run = config(dataset=f"{prefix}{tmp_path}", image_size=8)
    source = load_raw_data(run)
    rows = [PIXELS.tolist().index(one) for one in source.inputs.transpose(0, 2, 3, 1).tolist()]
    assert (sorted(rows[:8]), sorted(rows[8:]), source.test_rows) == (
        [*range(8)],
        [8, 9, 10, 11],
        4,
    )
    assert [source.classes[at] for at in source.labels] == [("dog", "cat")[r % 2] for r in rows]
    assert task_of(run).reader.files()
    assert sorted(tmp_path.rglob("*")) == files


@pytest.mark.parametrize(
    ("text", "outcome"),
    [
        ("Scans\r\n\r\nLABEL;File Name\r\nNA;a\\0.png\r\n;\r\nyes;b/1.png\r\n", ("na", "yes")),
        ("file_name,caption\na/0.png,a cat\n", ("a", "b")),
        ("file_name,label\na/0.png,x\nb/2.png,y\n", "line 3: its folder has no file 'b/2.png'"),
        ("file_name,label\n../data/a/0.png,x\n", "line 2: its folder has no file"),
        ("file_name,label\na/0.png,\n", "line 2 has no label"),
        ("file_name,label\na/0.png,x\na/0.png,y\n", "line 3 gives 'a/0.png' a second label"),
    ],
)
def test_a_table_of_labels_is_read_as_people_save_it(tmp_path, text, outcome):
    root = write(write(tmp_path / "data", "a", name="0.png"), "b")
    (root / "metadata.csv").write_text(text, "utf-8-sig")
    if isinstance(outcome, tuple):
        assert load_raw_data(config(dataset=str(root))).classes == outcome
    else:
        with pytest.raises(InputError, match=outcome):
            config(dataset=str(root))


def test_one_parquet_file_is_a_sites_data(tmp_path):
    table(slice(6)).to_parquet(tmp_path / "site.parquet")
    site = Site.checked({"data": str(tmp_path / "site.parquet")})
    assert site_labels(site) == ("Cat", "Dog")
    run = config(dataset="site-images", image_size=8)
    data = prepare_site(run, site, ["ant", "cat", "dog"], (3, 8, 8), evaluates=False)
    np.testing.assert_array_equal(data.everything.inputs, PIXELS[:6].transpose(0, 3, 1, 2))
    assert data.everything.labels.tolist() == [2, 1] * 3


def test_a_table_whose_labels_or_images_are_unclear_is_refused_by_name(tmp_path):
    rows = table(slice(4), boxes=[1, 2])
    rows.to_parquet(path := tmp_path / "a.parquet")
    with pytest.raises(InputError, match=r"no column 'kind'.*labels, boxes"):
        config(dataset=str(path), label_column="kind")
    with pytest.raises(InputError, match="row 1: the label is a list, not one value"):
        config(dataset=str(path), label_column="boxes")
    damaged = {"img": [{"bytes": b"no image", "path": None}], "labels": [0]}
    damaged = datasets.Dataset.from_dict(damaged, features=table(slice(1)).features)
    datasets.concatenate_datasets([table(slice(4)), damaged]).to_parquet(tmp_path / "b.parquet")
    with pytest.raises(InputError, match=r"b\.parquet, train row 5: it is damaged"):
        config(dataset=str(tmp_path / "b.parquet"))


@pytest.fixture
def little_memory(monkeypatch):
    monkeypatch.setattr(lazy_array, "HELD_BYTES", 4 * 3 * 16 * 16)
    yield
    prepare.cache_clear()


@pytest.mark.parametrize(
    "settings", [{"trigger": "warp", "partition": "shifted"}, {"trigger": "edge-case"}]
)
def test_a_set_read_on_demand_gives_the_same_model(tmp_path, request, settings):
    def trained(name):
        data = write_shapes(tmp_path / name, ["bar", "dot", "post"])
        small = {"image_size": 16, "clients": 3, "rounds": 2, "local_epochs": 1}
        small |= {"defense": "fedavg"}
        return run_here(
            tmp_path / f"{name}-run", dataset=str(data), attack="cba", **small, **settings
        )

    held = trained("held")
    request.getfixturevalue("little_memory")
    read = trained("read")
    assert isinstance(prepare(read.config()).test.inputs, lazy_array.LazyArray)
    assert model_bytes(read) == model_bytes(held)
    assert read.summary()["attack_success"] == held.summary()["attack_success"]


def test_memory_does_not_hold_the_set(tmp_path, monkeypatch):
    data = write_shapes(tmp_path / "data", ["bar", "dot", "post"])
    monkeypatch.setattr(lazy_array, "HELD_BYTES", image := 3 * 256 * 256)
    tracemalloc.start()
    ready = prepare(config(dataset=str(data), image_size=256, clients=2, partition="shifted"))
    total = sum(int(one[0, 0, 0]) for part in (ready.share(0), ready.test) for one in part.inputs)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert total
    assert peak < 15 * image  # of 60


@pytest.mark.usefixtures("little_memory")
def test_only_the_images_that_a_run_uses_are_decoded_and_only_once(tmp_path, monkeypatch):
    for split in ("train", "test"):
        write_shapes(tmp_path / split, ["bar", "dot"])
    decoded, decode = [], decoding.decode
    monkeypatch.setattr(decoding, "decode", lambda f, *rest: decoded.append(f) or decode(f, *rest))
    few = {"clients": 2, "samples_per_client": 5, "test_samples": 6, "partition": "iid"}
    preflight(run := config(dataset=str(tmp_path), image_size=16, group_column="none", **few))
    share = np.array(prepare(run).share(0).inputs)
    assert len(decoded) == 2 * 5 + 6

    cache = max(private_shelf("prepared").glob("*.pixels"), key=lambda path: path.stat().st_mtime)
    cache.write_bytes(cache.read_bytes().replace(b"\xff", b"\0")[:-100])
    np.testing.assert_array_equal(prepare(run).share(0).inputs, share)


@pytest.mark.usefixtures("little_memory")
def test_a_damaged_image_of_a_large_set_is_refused_before_the_run(tmp_path):
    for split in ("train", "test"):
        write_shapes(tmp_path / split, ["bar", "dot"])
    file = tmp_path / "train/dot/5.JPG"
    file.write_bytes(file.read_bytes()[:-60])
    with pytest.raises(InputError, match=r"dot/5\.JPG"):
        preflight(config(dataset=str(tmp_path), image_size=16, clients=2))


ROW_INDEXES = st.slices(9) | st.integers(-9, 8) | st.lists(st.integers(-9, 8), min_size=1)
MASKS = st.lists(st.booleans(), min_size=9, max_size=9).map(np.array)


@given(st.lists(ROW_INDEXES | MASKS | st.just((..., 1)), min_size=2, max_size=5))
def test_stored_inputs_behave_as_an_array(indexes):
    original = np.arange(54).reshape(9, 2, 3)
    array, stand_in = original.copy(), lazy_array.LazyArray((9, 2, 3), int, original.__getitem__)
    for number, index in enumerate(indexes):
        np.testing.assert_array_equal(stand_in[index], array[index], strict=True)
        stand_in[index] = array[index] = -number
    np.testing.assert_array_equal(stand_in * 2, array * 2)
    assert stand_in.mean() == array.mean()
    assert original.min() == 0


@pytest.fixture(scope="module")
def scans(tmp_path_factory):
    """A run on 12-bit scans, whose classes differ in brightness alone."""
    root, rng = tmp_path_factory.mktemp("scans"), np.random.default_rng(0)
    for name, level in (("dark", 500), ("light", 3000)):
        (root / "data" / name).mkdir(parents=True)
        for number in range(10):
            values = rng.integers(level, level + 900, (20, 14), "uint16")
            Image.fromarray(values).save(root / "data" / name / f"{number}.png")
    small = {"image_size": 8, "image_channels": 1, "clients": 2, "rounds": 3, "local_epochs": 10}
    run_here(root / "run", dataset=str(root / "data"), defense="fedavg", partition="iid", **small)
    return root


def test_new_scans_are_scaled_as_in_training_in_whatever_form_they_come(scans, tmp_path):
    model, files = load_model(scans / "run"), sorted(scans.glob("data/*/*"))
    images = [Image.open(file) for file in files]
    arrays = np.stack(images)
    datasets.Dataset.from_dict({"image": images}).to_parquet(tmp_path / "new.parquet")
    expected = model.predict_columns(scans / "data")
    assert list(expected["label"]) == [file.parent.name for file in files]
    assert list(expected["file"]) == [f"{file.parent.name}/{file.name}" for file in files]
    forms = [files, map(str, files), images, list(arrays), arrays, arrays[:, None], tmp_path]
    forms += [arrays.astype(int), torch.tensor(arrays.astype("int32")), arrays // 16 / 255]
    forms += [(arrays // 16).astype("uint8")[..., None].repeat(3, -1)]
    forms += [[file.read_bytes() for file in files], [{"image": image} for image in images]]
    for form in forms:
        np.testing.assert_allclose(
            model.predict_columns(form)["confidence"], expected["confidence"], 1e-6
        )
    for one in (files[-1], str(files[-1]), images[-1], arrays[-1], scans / "data/light"):
        assert set(model.predict(one)) == {"light"}

    export(scans / "run", tmp_path / "out")
    predict = runpy.run_path(tmp_path / "out/predict.py")["predict"]
    assert predict(files) == predict(images) == list(expected["label"])


@pytest.mark.parametrize(
    ("channels", "sides"),
    [(1, (8, 8)), (1, (1, 8, 8)), (1, (8, 8, 1)), (1, (8, 8, 3)), (3, (3, 8, 8)), (3, (8, 8, 3))],
)
def test_a_batch_of_bytes_gives_what_its_images_give_one_by_one(channels, sides):
    batch = np.random.default_rng(0).integers(0, 256, (5, *sides), "uint8")
    (whole,), (singly,) = (new_inputs(form, (channels, 8, 8), None) for form in (batch, [*batch]))
    np.testing.assert_array_equal(whole.inputs, singly.inputs, strict=True)


@pytest.mark.parametrize(
    ("new", "message"),
    [
        (np.full((2, 8, 8), -1.5), "Give floats from 0 to 1"),
        (np.full((8, 8), np.nan), "Give floats from 0 to 1"),
        (np.zeros((5, 64), "uint8"), "one image or 5 flattened"),
        (np.zeros((2, 5, 8, 8), "uint8"), r"Input 1 has the shape \(5, 8, 8\)"),
        ([np.zeros((8, 8), "uint8"), None], "Input 2 is a NoneType"),
        ([b"no image"], "Cannot read Input 1"),
        ("a sentence", "does not exist"),
    ],
)
def test_what_is_no_image_is_refused(scans, new, message):
    with pytest.raises(InputError, match=message):
        load_model(scans / "run").predict(new)
