"""Large float32 rounds take compiled loops and float32 blocks, and get the same results."""

from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedthorn import aggregate
from fedthorn.strategies.core import direct
from fedthorn.strategies.core.layout import Layout
from fedthorn.strategies.core.validation import Submission, admit
from fedthorn.strategies.numerics.compiled import inner_products

LARGEST = np.finfo("float32").max


def as_large():
    return patch.object(direct, "WORTHWHILE_VALUES", 1)


def made_up(sizes, clients, seed=0):
    rng = np.random.default_rng(seed)
    base = {f"p{at}": rng.normal(size=size).astype("float32") for at, size in enumerate(sizes)}
    drift = {name: rng.normal(0, 0.05, array.shape) for name, array in base.items()}
    return base, [
        {n: (a + length * rng.normal(drift[n], 0.05)).astype("float32") for n, a in base.items()}
        for length in rng.uniform(0.5, 2, clients)
    ]


def updates_of(base, models):
    arrivals = [Submission(str(at), model, 1) for at, model in enumerate(models)]
    return admit(base, Layout.of(base), arrivals).updates


@given(
    st.lists(st.integers(0, 40), max_size=4), st.integers(1, 6), st.integers(1, 50), st.booleans()
)
def test_blocks_hold_the_scaled_differences(sizes, clients, width, rounded):
    base, models = made_up([3, *sizes], clients)
    factors, flatten = np.linspace(-1, 2, clients), Layout.of(base).flatten
    expected = factors[:, None] * [flatten(model) - flatten(base) for model in models]
    with as_large():
        view = replace(updates_of(base, models), block_columns=width)
        view = (view.rounded() if rounded else view).scaled(factors)
        found = np.hstack([block for _, block in view.blocks()])
        gram = view.gram(with_base=True)
    assert found.dtype == ("float32" if rounded else "float64")
    np.testing.assert_allclose(found, expected, rtol=3e-7 if rounded else 0)
    rows = np.vstack([expected, flatten(base)])
    np.testing.assert_allclose(gram, rows @ rows.T, atol=1e-4 if rounded else 1e-12)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@given(st.integers(1, 11), st.integers(1, 2500))
def test_inner_products_are_numpys(dtype, rows, columns):
    block = np.random.default_rng(rows).integers(-9, 9, (rows, columns)).astype(dtype)  # exact
    np.testing.assert_array_equal(inner_products(block), block @ block.T)


def test_sizes_that_do_not_fit_never_reach_the_compiled_loop():
    base, models = made_up([9], 3)
    with as_large():
        updates = updates_of(base, models)
        with pytest.raises(ValueError, match="broadcast"):
            updates.scaled(np.ones(7)).dense()
        with pytest.raises(ValueError, match="size"):
            replace(updates, layout=Layout({"p0": (90,)})).dense()


@pytest.mark.parametrize("defense", ["feddlad", "feddlad(clip=false)", "thorn"])
@pytest.mark.parametrize("hostile", [None, "far", LARGEST, 1e8, 1e-12, 0])
def test_verdicts_and_model_are_those_of_float64(defense, hostile):
    base, models = made_up([(40, 30), 40, (5, 40)], 25)
    base["p1"][:] = 0
    for model in models[:3] if hostile is not None else ():
        if hostile == "far":
            base["p0"][0, 0], model["p0"][0, 0] = -LARGEST, LARGEST
        else:
            model.update(base, p1=np.full(40, hostile, "float32"))
    exact = aggregate(defense, base, models, [100] * 25)
    with as_large():
        quick = aggregate(defense, base, models, [100] * 25)
    assert [v.status for v in quick.verdicts] == [v.status for v in exact.verdicts]
    for name, array in exact.model.items():
        np.testing.assert_allclose(quick.model[name], array, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("defense", ["feddlad", "thorn"])
def test_the_number_of_threads_changes_no_byte(defense):
    (base, models), results = made_up([(300, 400), 300], 25), set()
    for threads in (1, 2, 7):
        with as_large(), patch("fedthorn.strategies.numerics.threads.cores", return_value=threads):
            model = aggregate(defense, base, models, [100] * 25).model
        results.add(b"".join(array.tobytes() for array in model.values()))
    assert len(results) == 1
