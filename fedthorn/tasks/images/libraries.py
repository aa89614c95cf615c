"""Building a pretrained classifier with a new head, from transformers, timm or torchvision."""

import json
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from fedthorn.config.specs import Spec
from fedthorn.data import hub
from fedthorn.errors import InputError, printable
from fedthorn.tasks.images.pretrained import (
    Pretrained,
    architecture,
    has_weights,
    is_timm,
    on_hub,
    torchvision_weights,
)

# Their auxiliary heads would never train, and Inception's needs images of 299 pixels.
WITH_AUXILIARY_HEADS = ("googlenet", "inception_v3")
# More new tensors than these are not just a head.
_HEAD_TENSORS = 8
# Of timm's settings, those that describe the model. Others can name a file or an address to load.
_TIMM_DESCRIPTION = ("classifier", "first_conv", "fixed_input_size", "input_size", "label_offset")
_TIMM_LOADING = ("pretrained", "checkpoint", "cache_dir", "num_classes")
_BICUBIC = 3


def build(model: str, own: Pretrained, side: int, classes: int) -> Any:
    try:
        if not model.startswith("hf:"):
            return _from_torchvision(model, own.side, classes)
        return (_from_timm if is_timm(model[3:]) else _from_transformers)(model[3:], side, classes)
    except InputError:
        raise
    except Exception as error:  # the libraries have no common base for their errors
        raise InputError(
            f"Cannot load {model} as a pretrained classifier of {side}x{side} images: "
            f"{printable(error, 300)}"
        ) from error


def save(
    module: Any, repository: str, side: int, folder: Path, classes: Sequence[str], problem: str
) -> None:
    """A Hugging Face folder whose processor does as training did. Without `classes`, no weights."""
    own, state = on_hub(repository), module.state_dict() if classes else {}
    weights = {name: value.cpu().contiguous() for name, value in state.items()}
    if is_timm(repository):
        settings = _timm_settings(repository, side)
        settings["pretrained_cfg"] |= {
            "input_size": [len(own.mean), side, side],
            **{"mean": own.mean, "std": own.std},
            **{"interpolation": "bicubic", "crop_mode": "squash", "crop_pct": 1.0},
        }
        settings |= {"num_classes": module.num_classes, "label_names": classes or None}
        settings["problem_type"] = problem
        (folder / "config.json").write_text(json.dumps(settings, indent=2))
        if classes:
            save_file(weights, folder / "model.safetensors", {"format": "pt"})
        return
    steps = {
        "image_processor_type": f"{'PPLCNet' if own.blue_first else 'ViT'}ImageProcessor",
        **{"do_resize": True, "size": {"height": side, "width": side}, "resample": _BICUBIC},
        **{"do_center_crop": False, "do_convert_rgb": len(own.mean) == 3},
        **{"do_rescale": True, "rescale_factor": 1 / 255},
        **{"do_normalize": True, "image_mean": own.mean, "image_std": own.std},
    }
    if own.blue_first and (own.mean, own.std) == ((0, 0, 0), (1, 1, 1)):  # in older libraries too
        steps["image_processor_type"] = "MobileViTImageProcessor"
    elif own.blue_first:
        steps["resize_short"] = None
    (folder / "preprocessor_config.json").write_text(json.dumps(steps, indent=2))
    if classes:
        hub.name_classes(module.config, classes)
        module.config.problem_type = problem
        module.save_pretrained(folder, state_dict=weights)
    else:
        module.config.save_pretrained(folder)


def _from_transformers(repository: str, side: int, classes: int) -> Any:
    auto_class, settings = "AutoModelForImageClassification", hub.model_settings(repository)
    settings.num_labels = classes  # PVT does not count its labels
    hub.name_classes(settings, list(map(str, range(classes))))
    if not has_weights(repository):
        return hub.empty_model(auto_class, settings)

    def loaded() -> Any:
        model, report = hub.load_model(auto_class, repository, settings)
        new = [*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])]
        _start_head(repository, model, new, classes)
        return model

    model, vision = loaded(), getattr(settings, "vision_config", settings)
    places = {name: p for name, p in model.named_parameters() if "position_embedding" in name}
    has_patches = isinstance(getattr(vision, "patch_size", None), int)
    if places and has_patches and isinstance(native := vision.image_size, int) and native != side:
        vision.image_size = side
        model, grids = loaded(), (native // vision.patch_size, side // vision.patch_size)
        for name, known in places.items():
            model.get_parameter(name).detach().copy_(_regridded(known.detach(), *grids))
    return model


def _regridded(places: Tensor, old: int, new: int) -> Tensor:
    """A transformer's embeddings of the patches' places, stretched over another grid."""
    tokens = places.reshape(-1, places.shape[-1])
    extra, grid = tokens[: -(old**2)], tokens[-(old**2) :].T.reshape(1, -1, old, old)
    grid = nn.functional.interpolate(grid, (new, new), mode="bicubic")
    return torch.cat([extra, grid[0].flatten(1).T])


def _from_timm(repository: str, side: int, classes: int) -> Any:
    import timm

    settings, loads = _timm_settings(repository, side), has_weights(repository)
    if settings["architecture"] not in timm.list_models():
        raise ValueError(f"timm {timm.__version__} has no {settings['architecture']}.")
    weights, source = {}, settings["pretrained_cfg"]
    if loads:
        if not (file := hub.model_path(repository, "model.safetensors")):
            raise ValueError("it has no model.safetensors.")
        weights = {name.removeprefix("timm_model."): w for name, w in load_file(file).items()}
    model = timm.create_model(
        settings["architecture"],
        pretrained=loads,
        pretrained_cfg=source | {"state_dict": weights, "num_classes": settings["num_classes"]},
        num_classes=classes,
        **settings["model_args"],
    )
    model.pretrained_cfg = model.default_cfg = source  # lets go of the file's weights
    if loads:
        # timm itself fits other tensors to the image size.
        new = [
            name
            for name, p in model.named_parameters()
            if name not in weights or (p.shape[:1] == (classes,) != weights[name].shape[:1])
        ]
        _start_head(repository, model, new, classes)
    return model


def _timm_settings(repository: str, side: int) -> dict[str, Any]:
    settings = hub.model_file(repository)
    own, given = settings["pretrained_cfg"], settings.get("model_args") or {}
    arguments = {key: value for key, value in given.items() if not key.startswith(_TIMM_LOADING)}
    if own.get("fixed_input_size") or "img_size" in arguments:
        arguments["img_size"] = side
    return {
        "architecture": settings["architecture"],
        "num_classes": settings.get("num_classes", own.get("num_classes", 1000)),
        "model_args": arguments,
        "pretrained_cfg": {key: own[key] for key in _TIMM_DESCRIPTION if key in own},
    }


def _from_torchvision(model: str, side: int, classes: int) -> Any:
    from torchvision.models import get_model

    name, options = architecture(model), dict[str, Any]()
    if name in WITH_AUXILIARY_HEADS:
        options = {"aux_logits": False, "init_weights": False, "transform_input": True}
    elif name.startswith("vit_"):
        options = {"image_size": side}
    module = get_model(name, num_classes=classes, **options)
    if not Spec.parse(model).options.get("load", True):
        return module
    try:
        known = torchvision_weights(model).get_state_dict(
            progress=False, check_hash=True, weights_only=True
        )
    except OSError as error:
        raise InputError(
            f"Cannot download the weights of {model}: {printable(error)}. To work offline, put "
            f"{torchvision_weights(model).url} in {Path(torch.hub.get_dir(), 'checkpoints')}."
        ) from None
    # DenseNet's files still say norm.1 for norm1.
    weights, state = {key.replace(".", ""): w for key, w in known.items()}, module.state_dict()
    new = []
    for key, tensor in state.items():
        if (found := weights.get(key.replace(".", ""))) is not None and found.shape == tensor.shape:
            tensor.copy_(found)
        elif tensor.is_floating_point():
            new.append(key)
    _start_head(model, module, new, classes)
    return module


def _start_head(model: str, module: nn.Module, new: Collection[str], classes: int) -> None:
    """A new head starts at zero. Short steps would take many rounds to drown a random one."""
    if len(new) > _HEAD_TENSORS:
        raise InputError(
            f"The weights of {model} do not fit its architecture: {len(new)} tensors would stay "
            f"random, such as {printable(min(new))}."
        )
    for name, layer in module.named_modules():
        is_head = isinstance(layer, nn.Linear) and layer.out_features == classes
        if is_head and f"{name}.weight" in new:
            for parameter in layer.parameters():
                nn.init.zeros_(parameter)
