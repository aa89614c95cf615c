"""Tiny models in the real formats. Their own libraries say what they should compute."""

import json
import runpy
import shutil

import numpy as np
import pytest
import timm
import torch
import torchvision
import transformers
from PIL import Image
from safetensors.numpy import load_file
from scipy.special import softmax

from fedthorn import InputError, load_model
from fedthorn.cli.model import export
from fedthorn.data.examples import Examples
from fedthorn.launch.preflight import preflight
from fedthorn.models.training import train_steps
from fedthorn.tasks.images.libraries import save
from fedthorn.tasks.learners import new_learner
from tests.data.support import write_shapes
from tests.deploy import support as sites_here
from tests.support import config, run_here

STATISTICS = {"image_mean": [0.2, 0.4, 0.6], "image_std": [0.5, 0.3, 0.1]}
SQUARE = {"size": {"height": 32, "width": 32}}
TRANSFORMER = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
PATCHES = TRANSFORMER | {"image_size": 32, "patch_size": 8, "intermediate_size": 16}
PIXELS = np.random.default_rng(0).integers(0, 256, (6, 3, 32, 32), "uint8")


def pictures(pixels):
    return [Image.fromarray(one.transpose(1, 2, 0)) for one in pixels]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root, hf = tmp_path_factory.mktemp("models"), transformers
    torch.manual_seed(0)
    vit = hf.ViTForImageClassification(hf.ViTConfig(**PATCHES, num_labels=7))
    stages = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [2, 2], "num_labels": 7}
    resnet = hf.ResNetForImageClassification(hf.ResNetConfig(**stages, layer_type="basic"))
    made = {
        "vit": (vit, hf.ViTImageProcessor(**SQUARE, **STATISTICS)),
        "resnet": (resnet, hf.ConvNextImageProcessor(size={"shortest_edge": 32}, crop_pct=1.0)),
        "dinov2": (hf.Dinov2Model(hf.Dinov2Config(**PATCHES)), hf.ViTImageProcessor(**SQUARE)),
        "unscaled": (vit, hf.ViTImageProcessor(**SQUARE, do_rescale=False, do_normalize=False)),
        "offset": (vit, hf.EfficientNetImageProcessor(**SQUARE, **STATISTICS, rescale_offset=True)),
        "blue-first": (vit, hf.MobileViTImageProcessor(size=32, crop_size=32)),
    }
    for name, parts in made.items():
        for part in parts:
            part.save_pretrained(root / name)
    for name, architecture in {"timm": "test_resnet", "timm-vit": "test_vit"}.items():
        described = {"input_size": (3, 32, 32), "crop_pct": 1.0, "mean": (0.1, 0.2, 0.3)}
        sized = {"img_size": 32, "dynamic_img_size": False} if "vit" in name else {}
        model = timm.create_model(
            architecture, num_classes=7, pretrained_cfg_overlay=described, **sized
        )
        timm.models._hub.save_for_hf(model, root / name, model_args=sized, safe_serialization=True)
        # transformers, the oracle here, takes the number of classes only from the top level.
        settings = json.loads((file := root / name / "config.json").read_text())
        file.write_text(json.dumps(settings | {"model_args": sized}))
    return root


@pytest.fixture(scope="module")
def shapes(tmp_path_factory):
    return write_shapes(tmp_path_factory.mktemp("data") / "shapes", ["bar", "dot", "post"])


def their_logits(folder, images):
    model = transformers.AutoModelForImageClassification.from_pretrained(folder).eval()
    inputs = transformers.AutoImageProcessor.from_pretrained(folder)(images, return_tensors="pt")
    with torch.no_grad():
        return model(**inputs).logits.numpy()


@pytest.mark.parametrize(
    "name", ["vit", "resnet", "unscaled", "offset", "blue-first", "timm", "timm-vit"]
)
def test_a_model_computes_what_it_does_behind_its_own_processor(models, tmp_path, name):
    run = config(model=f"hf:{models / name}", device="cpu")
    assert (run.image_size, run.image_channels, run.optimizer) == (32, 3, "adamw")
    learner = new_learner(run, (3, 32, 32), 7)
    ours = learner.logits(Examples(PIXELS, np.arange(6)))
    np.testing.assert_allclose(ours, their_logits(models / name, pictures(PIXELS)), atol=1e-5)
    save(
        learner.model,
        str(models / name),
        32,
        tmp_path,
        tuple("abcdefg"),
        "single_label_classification",
    )
    np.testing.assert_allclose(ours, their_logits(tmp_path, pictures(PIXELS)), atol=1e-5)


@pytest.mark.parametrize(
    ("name", "size"), [("vit", 16), ("resnet", 32), ("dinov2", 24), ("timm", 24), ("timm-vit", 48)]
)
def test_upper_layers_train_and_the_export_agrees_with_the_run(
    models, shapes, tmp_path, name, size
):
    sent = set()

    def note(client, round_, content):
        sent.update(content["arrays"])
        return content

    source = shutil.copytree(models / name, tmp_path / "model")
    settings = {"dataset": str(shapes), "model": f"hf:{source}", "image_size": size}
    settings |= {"train_layers": 1, "clients": 2, "rounds": 1, "defense": "fedavg", "device": "cpu"}
    folder = run_here(tmp_path / "run", note, **settings)
    before = new_learner(folder.config(), (3, size, size), 3).arrays(whole=True)
    after = load_file(folder.path / "model.safetensors")
    moved = {key for key in after if (after[key] != before[key]).any()}
    assert not any(head.any() for head in list(before.values())[-2:])
    assert moved <= sent
    assert 4 < len(moved) <= len(sent) < len(after) * 0.6
    assert list(before)[-1] in moved

    shutil.rmtree(source)
    export(folder.path, tmp_path / "out")
    files = sorted(shapes.glob("*/[0-9]*[02].png"))
    answers = load_model(folder.path).predict_columns(files)
    logits = their_logits(tmp_path / "out", [Image.open(file).convert("RGB") for file in files])
    np.testing.assert_allclose(answers["confidence"], softmax(logits, 1).max(1), atol=0.01)
    labels = transformers.AutoConfig.from_pretrained(tmp_path / "out").id2label
    assert labels == {0: "bar", 1: "dot", 2: "post"}
    assert runpy.run_path(tmp_path / "out/predict.py")["predict"](files) == list(answers["label"])


def test_sites_train_a_pretrained_model_on_their_own_images(models, shapes, tmp_path):
    sites = sites_here.Sites({name: {"data": str(shapes)} for name in "abc"})
    settings = {"model": f"hf:{models / 'timm'}", "train_layers": 1, "rounds": 1, "device": "cpu"}
    folder = sites_here.run(tmp_path, sites, dataset="site-images", **settings)
    assert set(sites_here.statuses(folder)[0].values()) == {"aggregated"}  # all three are alike
    assert load_model(folder.path).classes == ("bar", "dot", "post")


def test_a_vit_at_another_size_keeps_its_sense_of_place(models):
    learner = new_learner(config(model=f"hf:{models / 'vit'}", image_size=16), (3, 16, 16), 7)
    model = transformers.AutoModelForImageClassification.from_pretrained(models / "vit")
    processor = transformers.AutoImageProcessor.from_pretrained(models / "vit")
    small = PIXELS[..., :16, :16]
    inputs = processor(pictures(small), do_resize=False, return_tensors="pt")
    theirs = model(**inputs, interpolate_pos_encoding=True).logits.detach()
    np.testing.assert_allclose(learner.logits(Examples(small, np.arange(6))), theirs, atol=1e-6)


def test_torchvisions_weights_are_used_when_asked_for_and_not_needed_later(tmp_path, monkeypatch):
    weights = torchvision.models.ShuffleNet_V2_X0_5_Weights.DEFAULT
    original = torchvision.models.shufflenet_v2_x0_5().eval()
    file = tmp_path / "torch/hub/checkpoints" / weights.url.rpartition("/")[2]
    file.parent.mkdir(parents=True)
    torch.save(original.state_dict(), file)
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    monkeypatch.setattr(torch.hub, "download_url_to_file", no_network)

    name = "torchvision.models:shufflenet_v2_x0_5(weights=default)"
    run = config(model=name, device="cpu")
    assert (run.model, run.image_size) == (name.replace("default", "IMAGENET1K_V1"), 224)
    ours = new_learner(config(model=name, image_size=32), (3, 32, 32), 1000)
    steps = weights.transforms(crop_size=32, resize_size=32)
    theirs = original(steps(torch.tensor(PIXELS))).detach()
    np.testing.assert_allclose(ours.logits(Examples(PIXELS, np.arange(6))), theirs, atol=1e-6)

    small = {"clients": 2, "rounds": 1, "samples_per_client": 8, "test_samples": 10}
    folder = run_here(
        tmp_path / "run", model=name, image_size=32, train_layers=1, defense="fedavg", **small
    )
    file.unlink()
    assert len(load_model(folder.path).predict(PIXELS)) == 6
    with pytest.raises(InputError, match="To work offline, put"):
        new_learner(run, (3, 32, 32), 3)


def no_network(*arguments, **options):
    raise OSError("no network")


class HeadFirst(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.upper = torch.nn.Linear(4, 10), torch.nn.Linear(4, 4)
        self.lower, self.norm = torch.nn.Linear(64, 4), torch.nn.BatchNorm1d(4)

    def forward(self, images):
        return self.head(self.upper(self.norm(self.lower(images.flatten(1)))))


@pytest.mark.parametrize(
    ("model", "layers", "trained"),
    [
        ("resnet18", 2, {"layer4", "fc"}),
        ("small-cnn", 2, {"conv2", "norm2", "linear1", "output"}),
        (f"{__name__}:HeadFirst", 1, {"upper", "head"}),
    ],
)
def test_frozen_layers_keep_their_statistics_and_stay_at_home(model, layers, trained):
    learner = new_learner(config(model=model, train_layers=layers), (1, 8, 8), 10)
    before = learner.arrays(whole=True)
    train_steps(learner, Examples(PIXELS[:, :1, :8, :8], np.arange(6)), 0, 2)
    after = learner.arrays(whole=True)
    moved = {name for name in after if (after[name] != before[name]).any()}
    assert {name.split(".")[0] for name in moved} == trained
    assert {name.split(".")[0] for name in learner.sent} == trained


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": "resnet18", "train_layers": 9}, "8 at most"),
        ({"model": "torchvision.models:resnet18(weights=v9)"}, "Choose from: imagenet1k_v1"),
        ({"model": "torchvision.models:resnet18(load=false)"}, "option 'load'"),
        ({"model": "torchvision.models:resnet17(weights=default)"}, "Did you mean 'resnet1"),
        ({"dropout": 0.1}, "does not apply to image models"),
    ],
)
def test_a_setting_that_cannot_work_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        preflight(config(**settings))


@pytest.mark.parametrize(
    ("name", "file", "change", "message"),
    [
        ("vit", "model.safetensors", None, "no safetensors weights"),
        ("vit", "config.json", None, "no config.json"),
        ("vit", "config.json", {"num_hidden_layers": 4}, "would stay random"),
        ("vit", "config.json", {"vocab_size": 9}, "one of text"),
        ("vit", "config.json", {"num_channels": 5}, "5 channels"),
        ("timm", "config.json", {"architecture": "test_byobnet"}, "Cannot load|stay random"),
        ("timm", "config.json", {"architecture": "local-dir:elsewhere"}, "timm .* has no"),
    ],
)
def test_a_folder_that_holds_no_sound_model_is_refused(
    models, tmp_path, name, file, change, message
):
    path = shutil.copytree(models / name, tmp_path / "model") / file
    if change:
        path.write_text(json.dumps(json.loads(path.read_text()) | change))
    else:
        path.unlink()
    with pytest.raises(InputError, match=message):
        preflight(config(model=f"hf:{path.parent}"))
