"""Choosing where to train, and making the results there repeatable."""

import logging
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fedthorn.errors import InputError

log = logging.getLogger("flwr")


def usable_gpus(name: str) -> list[int]:
    """The GPUs that `device=name` may use. With none, the CPU trains."""
    count = torch.cuda.device_count() if name != "cpu" and torch.cuda.is_available() else 0
    _, _, index = name.partition(":")
    if name.startswith("cuda") and int(index or 0) >= count:
        raise InputError(f"device={name}, but PyTorch sees {count} GPU(s) here. Try device=auto.")
    wanted = [int(index)] if index else list(range(count))
    usable = [gpu for gpu in wanted if _has_kernels(gpu)]
    if wanted and not usable:
        major, minor = torch.cuda.get_device_capability(wanted[0])
        reason = (
            f"PyTorch {torch.__version__} has no kernels for the "
            f"{torch.cuda.get_device_name(wanted[0])} (sm_{major}{minor})"
        )
        if name != "auto":
            raise InputError(f"{reason}. Install a build that has them, or use device=cpu.")
        _warn_once(f"fedthorn: {reason}, so the CPU trains.")
    return usable


def choose_device(name: str) -> torch.device:
    """For our own processes: on a GPU, it sets torch's switches so that results repeat."""
    if (device := find_device(name)).type == "cuda":
        _make_repeatable()
    return device


def find_device(name: str) -> torch.device:
    """The process's current GPU if it may be used, so that an engine can spread its workers."""
    if not (gpus := usable_gpus(name)):
        return torch.device("cpu")
    current = torch.cuda.current_device()
    return torch.device("cuda", current if current in gpus else gpus[0])


def memory_of(gpu: int) -> int:
    """All of it. Asking how much is free would take some, for a context in this process."""
    return int(torch.cuda.get_device_properties(gpu).total_memory)


def _has_kernels(gpu: int) -> bool:
    return can_run(torch.cuda.get_device_capability(gpu), torch.cuda.get_arch_list())


def can_run(capability: tuple[int, int], built_for: Sequence[str]) -> bool:
    """Machine code runs on later GPUs of its generation, and PTX on all later ones."""
    targets = [re.fullmatch(r"(sm|compute)_(\d+)(\d)\D?", name) for name in built_for]
    if not any(targets):  # a build for another maker's GPUs
        return True
    return any(
        (int(major), int(minor)) <= capability
        and (kind == "compute" or int(major) == capability[0])
        for kind, major, minor in (target.groups() for target in targets if target)
    )


@cache
def _warn_once(message: str) -> None:
    log.warning("%s", message)


def _make_repeatable() -> None:
    """By default, convolutions round float32 to 10 bits, and sums have no fixed order."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cudnn.benchmark, torch.backends.cudnn.deterministic = False, True
    # A layer that has no repeatable kernel still trains, with torch's warning. In that mode the
    # fused attention kernels would stay unrepeatable.
    torch.set_deterministic_debug_mode("warn")  # the other switch for it imports a compiler
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    torch.backends.cuda.enable_flash_sdp(False)
    torch.backends.cuda.enable_mem_efficient_sdp(False)
    torch.backends.cuda.enable_cudnn_sdp(False)


@contextmanager
def differentiable(module: nn.Module) -> Iterator[None]:
    """For forward passes in evaluation mode, in which cuDNN's recurrent layers have no gradient."""
    was_enabled = torch.backends.cudnn.enabled
    if any(isinstance(layer, nn.RNNBase) for layer in module.modules()):
        torch.backends.cudnn.enabled = False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = was_enabled


def rows_on(device: torch.device, values: NDArray[Any] | Tensor, rows: NDArray[Any]) -> Tensor:
    """A plain copy would wait until the GPU is idle, and then leave it so while we catch up."""
    if isinstance(values, Tensor):
        return values[torch.from_numpy(rows).to(device, non_blocking=True)]
    batch = torch.from_numpy(values[rows])
    return batch if device.type == "cpu" else batch.to(device, non_blocking=True)


def half_precision(device: torch.device) -> torch.dtype:
    """bfloat16 has float32's range. GPUs from before 2020 lack it."""
    old_gpu = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] < 8
    return torch.float16 if old_gpu else torch.bfloat16


def has_room_for_data(device: torch.device) -> bool:
    """Data may stay on a GPU while half of its memory is free. On a CPU it is there already."""
    if device.type != "cuda":
        return False
    free, total = torch.cuda.mem_get_info(device)
    return 2 * free > total


@contextmanager
def one_torch_thread() -> Iterator[int]:
    """Sums then have one order, so a seed gives the same bytes. Yields the number it had before."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield threads
    finally:
        torch.set_num_threads(threads)
