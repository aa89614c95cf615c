"""Reference examples, and forgetting on them."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit
from sklearn.linear_model import Ridge
from torch import nn
from transformers.pytorch_utils import Conv1D

from fedthorn import InputError, Reference, RobustStrategy, aggregate
from fedthorn.launch.preflight import preflight
from fedthorn.strategies.chains import make_defense
from fedthorn.strategies.stages.forget import Forget
from fedthorn.tasks.federated_data import prepare
from fedthorn.tasks.reference_examples import reference_examples
from tests.data.support import write_shapes
from tests.support import config, model_bytes, run_here


def arrays_of(module):
    return {name: tensor.numpy().copy() for name, tensor in module.state_dict().items()}


def moved(base, seed=0):
    rng = np.random.default_rng(seed)
    return {name: (a + rng.normal(size=a.shape)).astype(a.dtype) for name, a in base.items()}


def after_forgetting(module, inputs, spec="fedavg+forget(shift=none)"):
    base = arrays_of(module)
    model = moved(base)
    return base, model, aggregate(spec, base, [model], reference=Reference(module, inputs)).model


@pytest.mark.parametrize("make", [lambda: nn.Linear(30, 4), lambda: Conv1D(4, 30)])
@given(count=st.sampled_from([25, 80]), seed=st.integers(0, 99))
def test_forgetting_is_a_ridge_regression_on_what_the_layer_learned(make, count, seed):
    rng, module = np.random.default_rng(seed), make()
    inputs = 3 + rng.normal(size=(count, 3)) @ rng.normal(size=(3, 30))
    inputs += rng.normal(0, 0.05, inputs.shape)
    base, model, result = after_forgetting(
        module, inputs, "fedavg+forget(strength=0.002, shift=none)"
    )
    turn = np.transpose if isinstance(module, Conv1D) else np.asarray
    learned = {name: model[name] - base[name] for name in base}
    ridge = Ridge(0.002 * count * inputs.var(axis=0).sum())
    ridge.fit(inputs, inputs @ turn(learned["weight"]).T + learned["bias"])
    np.testing.assert_allclose(turn(result["weight"] - base["weight"]), ridge.coef_, atol=1e-3)
    np.testing.assert_allclose(result["bias"] - base["bias"], ridge.intercept_, atol=1e-2)


@pytest.mark.parametrize(
    "layer",
    [
        nn.Conv1d(3, 2, 3, stride=2),
        nn.Conv2d(3, 2, (2, 3), padding=(1, 2), dilation=(2, 1), padding_mode="reflect"),
        nn.Conv2d(3, 2, 3, padding="same"),
        nn.Conv3d(3, 2, 2),
    ],
    ids=str,
)
def test_a_convolutions_rows_are_its_patches(layer):
    inputs = torch.randn(4, 3, *[6] * len(layer.kernel_size))
    (found,) = Reference(layer, inputs).layer_inputs(arrays := arrays_of(layer))
    outputs = found.rows @ arrays["weight"].reshape(2, -1).T + arrays["bias"]
    expected = layer(inputs).detach().movedim(1, -1).reshape(-1, 2)
    np.testing.assert_allclose(np.sort(outputs, axis=0), np.sort(expected, axis=0), atol=1e-5)


def test_a_word_that_no_example_holds_goes_back_to_where_it_started():
    base, model, result = after_forgetting(nn.Embedding(5, 3), np.array([[0, 1], [3, 0]]))
    np.testing.assert_allclose(result["weight"][[2, 4]], base["weight"][[2, 4]], atol=1e-6)
    np.testing.assert_allclose(result["weight"][[0, 1, 3]], model["weight"][[0, 1, 3]], atol=1e-3)


def test_forgetting_moves_no_class_past_its_budget_however_rare():
    """Only the rare class uses the second input, so a hard forgetting would take all of it."""
    inputs = np.c_[np.random.default_rng(0).normal(size=300), np.arange(300) < 3]
    labels, module = inputs[:, 1].astype(int), nn.Linear(2, 2)
    base = {name: 0 * array for name, array in arrays_of(module).items()}
    model = {"weight": np.float32([[0, 0], [0, 8]]), "bias": np.float32([4, 0])}

    def lost_by_rare_class(options):
        reference, spec = Reference(module, inputs, labels), f"fedavg+forget({options})"
        kept = aggregate(spec, base, [model], reference=reference).model
        return expit(4) - expit(np.diff(kept["weight"] @ inputs[0] + kept["bias"]).item())

    assert lost_by_rare_class("strength=0.1, shift=none") > 0.9
    assert 0 < lost_by_rare_class("strength=0.003") <= 0.02
    assert 0.02 < lost_by_rare_class("strength=0.003, shift=0.1") <= 0.1
    assert lost_by_rare_class("strength=0.1") <= 0.02


def test_clients_forget_in_every_fourth_round_and_only_if_the_stage_is_named():
    named, own = make_defense("thorn+forget"), make_defense("thorn")
    asked = [named.client_step(number, 5) for number in range(1, 9)]
    assert asked == [None, None, None, Forget(2e-5, rate=0.5, shift=None)] * 2
    assert own.client_step(4, 5) is None


def test_examples_that_explain_little_forget_slowly():
    inputs = np.random.default_rng(0).normal(size=(5, 200))
    base, model, result = after_forgetting(nn.Linear(200, 4), inputs)
    kept = np.linalg.norm(result["weight"] - base["weight"])
    # Each example lies wholly outside the others' span, where a quarter would be allowed.
    assert 0.9 < kept / np.linalg.norm(model["weight"] - base["weight"]) < 0.95


def test_the_start_is_the_first_rounds_model_and_the_users_module_is_left_alone():
    module = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2)).train()
    own, inputs = arrays_of(module), torch.randn(50, 3) * torch.tensor([1, 1, 0])
    first = model = {**own, "0.weight": own["0.weight"] + 5}
    state, reference = None, Reference(module, inputs)
    for _ in range(3):
        sent = {**model, "0.weight": model["0.weight"] + 1}
        listed = [dict(zip("0123456", m.values(), strict=True)) for m in (model, sent)]
        outcome = aggregate(
            "thorn(momentum=0)", listed[0], listed[1:] * 5, reference=reference, state=state
        )
        model, state = dict(zip(own, outcome.model.values(), strict=True)), outcome.state
    np.testing.assert_allclose(model["0.weight"] - first["0.weight"], [[3, 3, 0]] * 2, atol=0.01)
    assert outcome.report.knowledge == "reference"
    assert module.training
    np.testing.assert_equal(arrays_of(module), own)


def test_a_large_claim_needs_a_model_that_fits_the_labelled_examples():
    module, inputs = nn.Linear(2, 2, bias=False), np.array([[1.0, 0], [0, 1]])
    base, right = {"weight": np.zeros((2, 2))}, 0.1 * np.array([[1, -1], [-1, 1]])
    small = [{"weight": right + 0.01 * at} for at in range(3)]

    def weight(large, **known):
        models = [{"weight": large}, *small]
        return (
            aggregate("thorn(limit=none)", base, models, [2700, 100, 100, 100], **known)
            .verdicts[0]
            .weight
        )

    reference, biased = Reference(module, inputs, [0, 1]), np.array([[3.0, 1], [-3, -1]])
    assert weight(20 * right, reference=reference) == weight(biased) == pytest.approx(0.75)
    assert weight(biased, reference=reference) == pytest.approx(0.5)


LAYER = nn.Linear(3, 2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Reference(arrays_of(LAYER), np.zeros((4, 3))), "needs a torch module"),
        (lambda: Reference(LAYER, ["a text", "another"]), "tensor or an array"),
        (lambda: Reference(LAYER, np.zeros((1, 3))), "at least two"),
        (lambda: Reference(LAYER, np.zeros((4, 3)), [0, 1]), "must be 4 class numbers"),
        (lambda: Reference(LAYER, np.zeros((2, 3)), ["cat", "dog"]), "class numbers"),
        (lambda: after_forgetting(LAYER, np.zeros((4, 7))), "fails on its inputs"),
        (lambda: Reference(LAYER, np.zeros((2, 3))).logits({"w": np.zeros(2)}), "no array 'w'"),
        (lambda: RobustStrategy("median+forget"), "needs clean examples"),
        (lambda: RobustStrategy(reference=np.zeros(3)), "must be a fedthorn.Reference"),
        (lambda: config(reference="nowhere"), "nor a path that exists"),
        (lambda: config(dataset="site-images", reference=50), "no data to hold out"),
        (lambda: preflight(config(reference=1000)), "Lower reference"),
        (lambda: config(sizes="lab=3"), "sizes=clinic:9000"),
        (lambda: preflight(config(clients=3, vouch="1+3")), "no client '3'"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(InputError, match=message):
        call()


@pytest.mark.parametrize(("given", "held"), [("auto", 143), ("50", 50), (0, 0)])
def test_every_defense_gives_up_the_same_rows_and_no_client_or_test_has_them(given, held):
    data, whole = prepare(config(reference=given)), prepare(config(reference=0, defense="median"))
    assert len(data.reference) == held
    assert sorted(np.concatenate([data.rows.test, data.rows.reference, *data.shares])) == list(
        range(1797)
    )
    for own, other in zip(data.shares, whole.shares, strict=True):
        assert own.tolist() == [row for row in other if row not in data.rows.reference]
    assert (prepare(config(reference=given, defense="fedavg")).rows.root == data.rows.root).all()


def test_a_folder_of_the_users_own_is_numbered_by_the_runs_classes(tmp_path):
    write_shapes(tmp_path / "all", ["bar", "dot", "post"])
    settings = config(
        dataset=str(tmp_path / "all"), reference=str(write_shapes(tmp_path / "clean", ["post"]))
    )
    assert reference_examples(settings, prepare(settings)).labels.tolist() == [2] * 20
    assert len(prepare(settings).rows.root) == 0
    (tmp_path / "clean/post").rename(tmp_path / "clean/pole")
    with pytest.raises(InputError, match="own kind and classes"):
        preflight(
            config(
                dataset=settings.dataset,
                reference=str((tmp_path / "clean").rename(tmp_path / "other")),
            )
        )


@pytest.mark.parametrize(
    ("reference", "clients", "knowledge"), [("auto", 3, "reference"), (0, 16, "clients")]
)
def test_a_run_forgets_with_what_it_has_says_which_and_resumes_to_the_same_bytes(
    tmp_path, reference, clients, knowledge
):
    def run(name, rounds, defense="thorn+forget"):
        settings = {"clients": clients, "fraction_train": 1.0, "local_epochs": 1, "device": "cpu"}
        settings["samples_per_client"] = 180 // clients
        return run_here(
            tmp_path / name, reference=reference, rounds=rounds, defense=defense, **settings
        )

    whole, plain, _ = run("whole", 5), run("plain", 5, "thorn(forget=none)"), run("parts", 2)
    assert model_bytes(run("parts", 5)) == model_bytes(whole) != model_bytes(plain)
    assert (whole.summary()["knowledge"], plain.summary()["knowledge"]) == (knowledge, "none")


def test_some_images_are_read_again_with_less_contrast():
    module, images = nn.Sequential(nn.Flatten(), nn.Linear(12, 2)), torch.rand(20, 3, 2, 2)
    (found,) = Reference(module, images).layer_inputs(arrays_of(module))
    own, faded = np.split(found.rows, [20])
    assert sorted(own.tolist()) == sorted(images.flatten(1).tolist())
    assert len(faded) == 4
    for before, after in zip(own, faded, strict=False):
        slope, offset = np.polyfit(before, after, 1)
        assert 0.5 <= slope < 1
        np.testing.assert_allclose(after, slope * before + offset, atol=1e-5)
