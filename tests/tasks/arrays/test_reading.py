import io
import os
import zipfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.lib import format as npy
from sklearn.datasets import load_breast_cancer, make_classification

from fedthorn import InputError
from fedthorn.data.arrays.summary import agreed_schema, claim_in, summarise
from fedthorn.data.readers.arrays import files
from fedthorn.data.readers.arrays.schema import ArraySchema
from fedthorn.tasks.catalog import load_raw_data
from fedthorn.tasks.federated_data import prepare
from tests.support import config
from tests.tasks.arrays.support import saved, waves

WAVES = waves()
INPUTS, LABELS = WAVES["inputs"], WAVES["labels"]
RNG = np.random.default_rng(0)


def loaded(path, **settings):
    return load_raw_data(config(dataset=path, **settings))


def test_each_channel_is_standardised_and_the_form_of_the_file_makes_no_difference(tmp_path):
    plain = loaded(saved(tmp_path / "plain.npz"))
    by_channel = {"axis": (0, 2), "keepdims": True}
    standard = (INPUTS - INPUTS.mean(**by_channel)) / INPUTS.std(**by_channel)
    np.testing.assert_allclose(plain.inputs, standard, rtol=0.05, atol=0.05)
    turned = np.asfortranarray(INPUTS.transpose(0, 2, 1)).astype(">f8")
    with (tmp_path / "other.NPZ").open("wb") as file:
        np.savez_compressed(file, inputs=turned, labels=LABELS.astype("S")[:, None], note={})
    other = loaded(tmp_path / "other.NPZ")
    assert np.array_equal(other.inputs, plain.inputs)
    assert np.array_equal(other.labels, plain.labels)
    assert other.spellings == ("Fast", "slow")
    one_hot = {"labels": np.eye(2)[1 - plain.labels], "label_names": ["slow", "Fast"]}
    assert np.array_equal(loaded(saved(tmp_path / "hot.npz", **one_hot)).labels, plain.labels)


@pytest.mark.parametrize(
    ("inputs", "shape"),
    [
        (INPUTS[:, 0], (1, 48)),
        (INPUTS[:, 0, :, None], (1, 48)),
        (np.sin(np.pi / 2 * np.arange(64) + RNG.uniform(0, 7, (99, 1))), (1, 64)),
        (load_breast_cancer().data, (30,)),
        (make_classification(500, 40, random_state=0)[0], (40,)),
        (RNG.normal(size=(300, 8)) @ RNG.normal(size=(8, 384)), (384,)),
        (RNG.random((20, 9, 8, 3)), (3, 9, 8)),
    ],
)
def test_signals_are_told_from_features(inputs, shape):
    assert summarise(inputs, "auto").encoded_shape == shape


class Trap:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


def with_gap(value):
    inputs = INPUTS.copy()
    inputs[7, 1, 30] = value
    return inputs


@pytest.mark.parametrize(
    ("changed", "said"),
    [
        ({"inputs": np.array([Trap()] * 240)}, "only pickle could read"),
        ({"labels": np.array([Trap()] * 240)}, r"'labels'.*astype\(str\)"),
        ({"inputs": with_gap(np.nan)}, r"nan at \[7, 1, 30\]"),
        ({"inputs": with_gap(-np.inf)}, r"-inf at \[7, 1, 30\]"),
        ({"inputs": INPUTS * 1j}, "real numbers"),
        ({"inputs": INPUTS[:0]}, "a row for each example"),
        ({"inputs": np.zeros((2, 1_000_001), "i1")}, "limit is 1,000,000"),
        ({"labels": LABELS[:-1]}, r"\(239,\), and there are 240 inputs"),
        ({"labels": np.zeros((240, 2, 48))}, "labels of shape"),
        ({"labels": np.zeros(240)}, "two classes"),
        ({"patient_id": np.arange(9)}, "'patient_id'"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(tmp_path, monkeypatch, changed, said):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=said):
        prepare(config(dataset=saved(tmp_path / "bad.npz", **changed)))
    assert not (tmp_path / "unpickled").exists()


@pytest.mark.parametrize(
    ("shape", "size", "said"),
    [
        ((10**6, 10**6), 8, "over the limit"),
        ((10**4, 10**4), 8, "cut short"),
        ((2**10, 2**10), 2**23, "unpacks to 8 MiB"),
    ],
)
def test_a_header_or_an_archive_cannot_fill_memory(tmp_path, monkeypatch, shape, size, said):
    monkeypatch.setattr(files, "_ANY_RATIO_BYTES", 1 << 20)
    header = {"descr": "<f8", "fortran_order": False, "shape": shape}
    npy.write_array_header_1_0(start := io.BytesIO(), header)
    with zipfile.ZipFile(tmp_path / "a.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("inputs.npy", start.getvalue() + bytes(size))
    with pytest.raises(InputError, match=said):
        loaded(tmp_path / "a.npz")


@given(place=st.integers(0, 700), byte=st.integers(0, 255), cut=st.booleans())
def test_a_damaged_file_is_read_as_it_was_or_refused(tmp_path_factory, place, byte, cut):
    path = saved(tmp_path_factory.mktemp("a") / "a.npz", {"inputs": INPUTS[:3, :, :10]})
    whole = path.read_bytes()
    path.write_bytes(whole[:place] + (b"" if cut else bytes([byte]) + whole[place + 1 :]))
    try:
        inputs = files.read_inputs(path)
    except InputError:
        return
    assert np.array_equal(inputs, INPUTS[:3, :, :10])


@pytest.mark.parametrize(("name", "settings"), [("patient_id", {}), ("x", {"group_column": "x"})])
def test_a_patient_stays_on_one_side_and_each_site_is_a_client(tmp_path, name, settings):
    patient, site = np.arange(240) // 4, np.array(["b", "a", "c"])[np.arange(240) % 3]
    labels = np.where(np.arange(240) == 5, "", LABELS)
    path = saved(tmp_path / "a.npz", site=site, labels=labels, **{name: patient})
    data = prepare(config(dataset=path, partition="column(name=site)", **settings))
    patient, site = np.delete(patient, 5), np.delete(site, 5)
    sides = [
        patient[rows] for rows in (np.concatenate(data.shares), data.rows.test, data.rows.root)
    ]
    assert sum(len({*side}) for side in sides) == 60
    assert [{*site[share]} for share in data.shares] == [{"a"}, {"b"}, {"c"}]


@given(
    shape=st.lists(st.integers(-1, 50), max_size=3),
    layout=st.sampled_from(["channels-first", "channels-last", "features", "raw", "x"]),
    centres=st.lists(st.floats(), min_size=2, max_size=2),
    spreads=st.lists(st.floats(), min_size=1, max_size=2),
    is_alike=st.booleans(),
)
def test_one_liar_cannot_move_the_scales_out_of_the_honest_range(
    shape, layout, centres, spreads, is_alike
):
    honest = [summarise(waves(60, seed)["inputs"], "auto") for seed in (1, 2)]
    form = ((2, 48), "channels-first") if is_alike else (shape, layout)
    lie = claim_in(ArraySchema(*form, centres, spreads))
    agreed = agreed_schema([*honest, *[lie] * bool(lie)], "auto")
    assert agreed.encoded_shape == (2, 48)
    assert agreed.centres == pytest.approx((2000, 0), rel=0.02, abs=0.001)
    assert agreed.spreads == pytest.approx(honest[0].spreads, rel=0.2)
