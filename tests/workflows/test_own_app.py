"""Auditing and repairing the runs of users' own apps, whose triggers we planted and so know."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from torch import nn

from fedthorn import InputError, audit_model, repair_model
from fedthorn.detectors.audit.pixels import PixelSpace
from fedthorn.detectors.audit.space import Thresholds
from tests.support import assert_same_model, fedthorn
from tests.workflows import apps
from tests.workflows.apps import ATTACKER, RARE_TOKEN, SOURCE, TARGET, Images, Tokens, examples

IMAGES = Images()


@pytest.fixture(scope="module")
def backdoored(tmp_path_factory):
    out = tmp_path_factory.mktemp("app")
    assert apps.success(IMAGES, apps.train(IMAGES, out, attack_from=4, rounds=12)) > 0.9
    return out


def test_the_patch_its_classes_its_teacher_and_its_first_round_are_found(backdoored, tmp_path):
    module, names = IMAGES.module().requires_grad_(False), ["<b>cat", "dog", "owl"]
    before = apps.arrays_of(module)
    audit = audit_model(backdoored, module, *examples(IMAGES, 150), out=tmp_path, classes=names)

    (finding,) = audit["findings"]
    assert (audit["verdict"], audit["blamed"]) == ("backdoor", [str(ATTACKER)])
    assert (finding["source"], finding["target"]) == (names[SOURCE], names[TARGET])
    assert finding["trigger"]["text"] == "a patch in rows 12-14 and columns 0-2"
    assert finding["clients"][0]["since"] == 3  # the span of rounds 3 and 4
    assert json.loads((tmp_path / "audit.json").read_text())["findings"] == audit["findings"]
    page = (tmp_path / "report.html").read_text()
    assert "&lt;b&gt;cat" in page
    assert "<b>cat" not in page
    assert (page.count("data:image/png"), finding["examples"]) == (1, [])
    assert (tmp_path / "private/report.html").read_text().count("data:image/png") == 9
    assert_same_model(apps.arrays_of(module), before)
    assert module.training
    assert not any(p.requires_grad for p in module.parameters())


def test_without_a_history_it_is_found_and_nobody_is_named(backdoored, tmp_path):
    run = shutil.copytree(backdoored, tmp_path / "run", ignore=shutil.ignore_patterns("private"))
    audit = audit_model(run, IMAGES.module(), *examples(IMAGES, 150))
    assert (audit["findings"][0]["target"], audit["blamed"]) == (str(TARGET), [])


def test_a_trigger_just_short_of_the_threshold_is_named(backdoored, tmp_path, monkeypatch):
    given = backdoored, IMAGES.module(), *examples(IMAGES, 150)
    scale = audit_model(*given)["searched"]["strongest"] / 0.95
    monkeypatch.setattr(
        PixelSpace, "thresholds", Thresholds(*(scale * t for t in PixelSpace.thresholds[:2]))
    )
    audit = audit_model(*given, out=tmp_path)
    assert audit["verdict"] == "inconclusive"
    assert audit["searched"]["close"]["target"] == str(TARGET)
    assert "The most suspicious trigger is" in (tmp_path / "report.html").read_text()


def test_a_backdoor_that_is_not_found_is_unlearned_only_by_force(backdoored, tmp_path, monkeypatch):
    monkeypatch.setattr(PixelSpace, "thresholds", Thresholds(1e6, 1e6))
    run = shutil.copytree(backdoored, tmp_path / "run", ignore=shutil.ignore_patterns("private"))
    given = run, IMAGES.module(), *examples(IMAGES, 200)
    assert not repair_model(*given, out=tmp_path / "same")["changed"]
    same, before = (load_file(path / "model.safetensors") for path in (tmp_path / "same", run))
    assert_same_model(same, before)
    cost = repair_model(*given, out=tmp_path / "repaired", force=True)
    assert cost["triggers"] == []
    assert apps.success(IMAGES, load_file(tmp_path / "repaired/model.safetensors")) < 0.05


@pytest.mark.parametrize("kind", [IMAGES, Tokens()])
def test_a_clean_run_is_not_accused_even_with_a_suspicious_input(tmp_path, kind):
    apps.train(kind, tmp_path)
    inputs, labels = examples(kind, 150)
    audit = audit_model(tmp_path, kind.module(), inputs, labels, suspects=inputs[:2])
    assert audit["doubts"] == []
    assert (audit["verdict"], audit["findings"], audit["blamed"]) == ("nothing-found", [], [])
    assert [lead["answer"] for lead in audit["leads"]] == ["0", "1"]


def test_a_rare_token_is_found_and_unlearned(tmp_path):
    kind, run, out = Tokens(), tmp_path / "run", tmp_path / "repaired"
    assert apps.success(kind, apps.train(kind, run, attack_from=1, rounds=12)) > 0.9
    given = examples(kind, 150)
    audit = audit_model(run, kind.module(), *given)
    assert f"#{RARE_TOKEN}" in audit["findings"][0]["trigger"]["text"].split()
    assert audit["blamed"] == [str(ATTACKER)]

    cost = repair_model(run, kind.module(), *given, out=out)
    assert [own["trigger"] for own in cost["triggers"]] == [f["trigger"] for f in audit["findings"]]
    assert apps.success(kind, load_file(out / "model.safetensors")) < 0.05
    assert cost["accuracy"][1] >= cost["accuracy"][0] - 0.02


def test_the_command_takes_the_apps_module_and_arrays(backdoored, tmp_path):
    inputs, labels = examples(IMAGES, 200)
    np.savez(tmp_path / "clean.npz", inputs=inputs.numpy(), labels=labels.numpy())
    (tmp_path / "own_net.py").write_text(
        "from tests.workflows.apps import *\nbuild = Images().module"
    )
    with pytest.raises(InputError, match="--model MODULE:FACTORY"):
        fedthorn("audit", backdoored, "--out", tmp_path / "audit")
    given = f"reference={tmp_path}/clean.npz", "--model", "own_net:build", "--plugin-dir", tmp_path
    fedthorn("repair", backdoored, *given, "--out", tmp_path / "repaired")
    assert apps.success(IMAGES, load_file(tmp_path / "repaired/model.safetensors")) < 0.05


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"labels": None}, "labels"),
        ({"labels": torch.arange(30)}, "labels go up to 29"),
        ({"model": nn.Linear(2, 2)}, "same architecture"),
        ({"inputs": torch.rand(30, 5, 5, 1)}, "fails on its inputs"),
        ({"classes": ["a", "b"]}, "2 class names"),
        ({"suspects": torch.rand(1, 7)}, "clean ones' form"),
    ],
)
def test_what_does_not_fit_is_refused_and_nothing_is_left(backdoored, tmp_path, change, message):
    inputs, labels = examples(IMAGES, 30)
    given = {"model": IMAGES.module(), "inputs": inputs, "labels": labels} | change
    with pytest.raises(InputError, match=message):
        audit_model(backdoored, out=tmp_path / "audit", **given)
    assert not list(tmp_path.iterdir())
