"""Starting from an earlier run or a weights file, and choosing the optimiser."""

import shutil
import tomllib

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file

from fedthorn import InputError
from fedthorn.config.schema import Config
from fedthorn.launch.plan import combinations
from fedthorn.models.training import train_steps
from fedthorn.runs.folder import RunFolder
from fedthorn.runs.migrations import stored_settings
from fedthorn.strategies.flower.wire import decode
from fedthorn.tasks.federated_data import prepare
from fedthorn.tasks.learners import learner_for, make_learner
from tests.deploy import support as sites_here
from tests.support import (
    OLD,
    TINY,
    assert_same_model,
    config,
    fedthorn,
    model_bytes,
    run_here,
    typed,
)

pytestmark = pytest.mark.usefixtures("in_this_process")

PLAIN = TINY | {"defense": "fedavg", "reference": 0, "local-epochs": 5}
FROZEN = """
from torch import nn

def build(num_classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 16).requires_grad_(False), nn.Linear(16, 10))
"""


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    return run_here(tmp_path_factory.mktemp("first"), rounds=2, **PLAIN)


def weights_of(folder):
    return load_file(folder.path / "model.safetensors")


def start_of(**settings):
    resolved = config(**settings)
    return make_learner(resolved, prepare(resolved)).initial


@pytest.mark.parametrize("name", ["", "model.safetensors", "checkpoints/round-2.safetensors"])
def test_a_run_starts_from_the_earlier_weights(first, name):
    start = start_of(init=first.path / name, **PLAIN)
    assert_same_model(dict(sorted(start.items())), dict(sorted(weights_of(first).items())))


def test_a_run_that_barely_trains_keeps_the_earlier_model_and_its_accuracy(first, tmp_path):
    settings = {k: v for k, v in PLAIN.items() if k not in ("model", "plugin-dir")}
    settings |= {"init": first.path, "learning-rate": 1e-9, "rounds": 1}
    fedthorn("run", *typed(settings), "--out", tmp_path)
    second = RunFolder(tmp_path)
    assert second.config().model == "tiny:build"
    assert second.summary()["accuracy"] == first.summary()["accuracy"] > 0.2


def test_a_run_is_known_by_the_content_of_its_start(first, tmp_path):
    weights = weights_of(first)
    save_file(weights, start := tmp_path / "start.safetensors")
    fedthorn("run", *typed(PLAIN), f"init={start}", "rounds=1", "--out", tmp_path / "run")
    moved = start.rename(tmp_path / "moved.safetensors")
    fedthorn("run", f"init={moved}", "rounds=2", "--out", tmp_path / "run", "--resume")
    save_file({name: 2 * array for name, array in weights.items()}, moved)
    with pytest.raises(InputError, match=r"the content of init=.* changed"):
        fedthorn("run", "rounds=3", "--out", tmp_path / "run", "--resume")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda w: w | {"4.bias": np.zeros(3, "f")}, r"'4.bias' has shape \(3,\) in the file"),
        (lambda w: w | {"extra": np.zeros(3, "f")}, "the model has no array 'extra'"),
        (lambda w: {"4.bias": w["4.bias"]}, "the file has no array '2.weight'"),
        (lambda w: w | {"4.bias": np.full(10, np.nan, "f")}, "'4.bias' holds numbers that are not"),
    ],
)
def test_weights_that_do_not_fit_are_refused_before_the_run(first, tmp_path, change, message):
    save_file(change(weights_of(first)), start := tmp_path / "start.safetensors")
    with pytest.raises(InputError, match=message):
        fedthorn("run", *typed(PLAIN), f"init={start}", "--out", tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_other_starts_that_cannot_work_say_why(first, tmp_path):
    torch.save({}, tmp_path / "pickled.pt")
    for name, message in {"pickled.pt": "Pickled", "gone": "not exist", "": "has no model"}.items():
        with pytest.raises(InputError, match=message):
            fedthorn("run", *typed(PLAIN), f"init={tmp_path / name}", "--out", tmp_path / "run")


def test_as_many_classes_with_other_names_are_refused(first, tmp_path):
    earlier = RunFolder(shutil.copytree(first.path, tmp_path / "earlier"))
    earlier.write_summary(earlier.summary() | {"classes": list("abcdefghij")}, "completed")
    with pytest.raises(InputError, match=r"trained on the classes a, b, .* this run has 0, 1, "):
        fedthorn("run", *typed(PLAIN), f"init={earlier.path}", "--out", tmp_path / "run")


def test_a_strangers_run_cannot_choose_the_code():
    with pytest.raises(InputError, match="name it: model=tiny:build"):
        config(init=OLD / "thorn")


def test_sites_get_the_frozen_layers_of_a_file_that_they_cannot_read(tmp_path):
    (tmp_path / "half_frozen.py").write_text(FROZEN)
    settings = {"model": "half_frozen:build", "plugin_dir": tmp_path, "rounds": 1, "reference": 0}
    settings |= {"samples_per_client": 48, "defense": "fedavg", "device": "cpu"}
    other = run_here(tmp_path / "other", **settings | {"seed": 1, "clients": 1})
    simulated = run_here(tmp_path / "simulated", init=other.path, clients=1, **settings)

    def as_a_new_process(site, message, reply):
        learner_for.cache_clear()
        return reply

    grid = sites_here.Sites({"a": {"plugin-dir": str(tmp_path)}}, as_a_new_process)
    deployed = sites_here.run(tmp_path, grid, init=other.path, **settings)
    assert model_bytes(deployed) == model_bytes(simulated)
    _, message, _ = grid.seen[-1]
    assert set(decode(message.content["start"])) == {"1.weight", "1.bias"}
    assert str(other.path) not in str(dict(message.content["config"]))


def test_sites_that_forget_are_told_the_start(first, tmp_path):
    settings = {k: v for k, v in PLAIN.items() if k != "clients"} | {"defense": "fedavg+forget"}
    grid = sites_here.Sites({name: {"plugin-dir": str(OLD)} for name in "abc"})
    sites_here.run(tmp_path, grid, init=first.path, rounds=4, **settings)
    *_, message = (m for _, m, _ in grid.seen if m.metadata.message_type == "train")
    told = decode(message.content["start"])
    assert_same_model(dict(sorted(told.items())), dict(sorted(weights_of(first).items())))


@pytest.mark.parametrize(("name", "rate"), [("sgd", 0.02), ("AdamW", 1e-3)])
def test_each_optimiser_has_its_own_rate_and_takes_torchs_steps(name, rate):
    settings = config(optimizer=name, model="tiny:build", plugin_dir=OLD, batch_size=64)
    assert settings.learning_rate == rate
    data = prepare(settings)
    learner, batch = make_learner(settings, data), data.share(0).take(np.arange(16))
    twin = learner.clone()
    options = {"lr": rate, "weight_decay": settings.weight_decay}
    optimizer = (
        torch.optim.SGD(twin.model.parameters(), momentum=0.9, **options)
        if name == "sgd"
        else torch.optim.AdamW(twin.model.parameters(), **options)
    )
    for _ in range(3):
        optimizer.zero_grad()
        logits = twin.model(torch.tensor(batch.inputs) / 255)
        torch.nn.functional.cross_entropy(logits, torch.tensor(batch.labels)).backward()
        optimizer.step()
    train_steps(learner, batch, seed=0, steps=3)
    assert_same_model(learner.arrays(), twin.arrays(), atol=1e-5)
    learner.load(learner.initial)


@pytest.mark.parametrize(("model", "had"), [("vgg9", "sgd"), ("distilbert", "adamw")])
def test_a_stored_run_keeps_the_optimiser_that_it_had(model, had):
    stored = tomllib.loads((OLD / "thorn/config.toml").read_text()) | {"model": model}
    assert stored_settings(stored)["optimizer"] == had


def test_columns_to_drop_are_one_value(tmp_path):
    (path := tmp_path / "mine.toml").write_text('drop-columns = ["id", "name, given"]')
    (listed,), (typed_in,) = combinations([str(path)]), combinations(["drop-columns=id, name"])
    assert Config.checked(listed).dropped_columns() == ("id", "name, given")
    assert Config.checked(typed_in).dropped_columns() == ("id", "name")
