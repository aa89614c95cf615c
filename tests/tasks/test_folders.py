import shutil

import numpy as np
import pytest
from PIL import Image

from fedthorn import InputError
from fedthorn.tasks.images import folders
from tests.support import run_here

_LIT = {"bar": np.s_[6:10, :], "post": np.s_[:, 6:10], "dot": np.s_[:6, :6]}


def write_shapes(folder, classes, seed=0):
    """Class folders as people keep them: mixed sizes, modes and formats, and stray files."""
    rng = np.random.default_rng(seed)
    for name in classes:
        (folder / name).mkdir(parents=True)
        for number in range(20):
            pixels = rng.integers(0, 60, (16, 16), dtype="uint8")
            pixels[_LIT[name]] = 255
            mode, suffix = [("L", "png"), ("RGB", "JPG"), ("RGBA", "png"), ("P", "gif")][number % 4]
            image = Image.fromarray(pixels).resize((16 + number, 30 - number)).convert(mode)
            image.save(folder / name / f"{number}.{suffix}")
        for stray in ("Thumbs.db", "._0.png", "notes.txt"):
            (folder / name / stray).write_text("stray")
    (folder / ".ipynb_checkpoints").mkdir()
    (folder / "README.md").write_text("stray")
    return folder


def test_a_folder_of_images_is_a_dataset(tmp_path):
    data = write_shapes(tmp_path / "shapes", _LIT)
    summary = run_here(
        tmp_path / "run", dataset=str(data), clients=3, rounds=4, partition="iid", local_epochs=5
    ).summary()
    assert summary["classes"] == ["bar", "dot", "post"]
    assert summary["accuracy"] == 1


def test_every_mode_of_one_grey_gives_the_same_pixels(tmp_path):
    (tmp_path / "grey").mkdir()
    for mode in ("L", "LA", "RGB", "RGBA", "CMYK"):
        Image.new("L", (9, 5), 100).convert(mode).save(tmp_path / f"grey/{mode}.tiff")
    Image.fromarray(np.full((5, 9), 100 * 257, "uint16")).save(tmp_path / "grey/deep.png")
    source = folders.load(tmp_path, size=8, channels=3)
    assert source.inputs.shape == (6, 3, 8, 8)
    assert set(source.inputs.ravel()) == {100}


def test_a_photo_is_turned_as_its_camera_says(tmp_path):
    (tmp_path / "a").mkdir()
    upright, exif = Image.fromarray(np.tri(8, dtype="uint8") * 255), Image.Exif()
    exif[0x0112] = 6
    upright.rotate(90).save(tmp_path / "a/turned.png", exif=exif)
    np.testing.assert_array_equal(folders.load(tmp_path, 8, 1).inputs[0, 0], upright)


def test_train_and_test_folders_are_splits_and_not_classes(tmp_path):
    write_shapes(tmp_path / "Train", ["bar", "post"])
    shutil.move(write_shapes(tmp_path / "test", ["post"]) / "post", tmp_path / "test/Post")
    source = folders.load(tmp_path, 8, 1)
    assert (source.classes, source.test_rows, len(source.labels)) == (("bar", "post"), 20, 60)
    assert set(source.labels[-20:]) == {1}


def test_an_edited_image_is_read_again(tmp_path):
    (tmp_path / "a").mkdir()
    for side, grey in ((8, 10), (80, 200)):
        Image.new("L", (side, side), grey).save(tmp_path / "a/one.png")
        assert folders.load(tmp_path, 8, 1).inputs.max() == grey


def test_faults_are_named(tmp_path):
    with pytest.raises(InputError, match="one folder for each class"):
        folders.load(tmp_path, 8, 1)
    (write_shapes(tmp_path, ["bar"]) / "bar/torn.png").write_bytes(b"\x89PNG")
    with pytest.raises(InputError, match=r"torn\.png"):
        folders.load(tmp_path, 8, 1)
