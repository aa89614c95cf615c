"""Putting the arrays of a safetensors file into a module, or saying why they do not fit."""

from collections.abc import Collection
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from fedthorn.errors import InputError, printable

# Of our checkpoints, and of modules that were saved from DataParallel or torch.compile.
_PREFIXES = ("model/", "module.", "_orig_mod.")


@torch.no_grad()
def load(module: nn.Module, path: Path, model: str, optional: Collection[str] = ()) -> list[str]:
    """Gives the names that it changed among the `optional` ones, which the file may leave out."""
    held = module.state_dict(keep_vars=True).items()
    state = {name: value for name, value in held if isinstance(value, Tensor)}
    misfit, changed = f"{path} does not fit the model '{model}':", []
    try:
        with safe_open(path, "pt") as file:
            names = _own_names(file.keys(), state)
            if extra := sorted(names.keys() - state.keys()):
                raise InputError(f"{misfit} the model has no {_some(extra)}.")
            loaded = {id(state[name]) for name in names}  # a tied array is saved only once
            needed = (n for n in state if n not in optional and state[n].is_floating_point())
            if missing := [name for name in needed if id(state[name]) not in loaded]:
                raise InputError(f"{misfit} the file has no {_some(missing)}.")
            for name, stored in names.items():
                tensor, own = file.get_tensor(stored), state[name]
                if tensor.shape != own.shape:
                    raise InputError(
                        f"{misfit} '{name}' has shape {tuple(tensor.shape)} in the file, and "
                        f"{tuple(own.shape)} in the model. The number of classes and the size of "
                        "the inputs must be the same."
                    )
                if isinstance(own, nn.Parameter) and not _is_finite(tensor):
                    raise InputError(f"In {path}, '{name}' holds numbers that are not finite.")
                if name in optional and not torch.equal(own.cpu(), tensor.to(own.dtype)):
                    changed.append(name)
                own.copy_(tensor)
    except (OSError, SafetensorError) as error:
        raise InputError(
            f"Cannot read {path} as safetensors: {printable(error)}. Pickled weights (.pt, .pth, "
            ".bin) could run code, so save them with safetensors.torch.save_model."
        ) from None
    return changed


def _is_finite(tensor: Tensor) -> bool:
    return bool(tensor.sum(dtype=torch.float32).isfinite())  # one pass, and no copy


def _own_names(stored: Collection[str], own: Collection[str]) -> dict[str, str]:
    for prefix in _PREFIXES:
        if all(name.startswith(prefix) and name not in own for name in stored):
            return {name.removeprefix(prefix): name for name in stored}
    return {name: name for name in stored}


def _some(names: list[str]) -> str:
    others = f", nor {len(names) - 1} more of the other's arrays" if len(names) > 1 else ""
    return f"array '{printable(names[0])}'{others}"
