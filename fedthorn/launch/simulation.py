"""Running prepared run folders on Flower's simulation engine."""

import os
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from fedthorn.config.schema import Config
from fedthorn.launch.bundle import write_app
from fedthorn.launch.keeper import is_alive
from fedthorn.launch.processes import Kept, free_port, kept, program, scratch_folder
from fedthorn.launch.watching import Watch, follow
from fedthorn.runs.folder import RunFolder
from fedthorn.strategies.numerics.threads import cores
from fedthorn.tasks.catalog import is_text

WORKERS_PER_GPU = 4


def simulate(folders: Sequence[RunFolder], log: Path, watch: Watch) -> None:
    """Runs share one start of Flower and Ray, unless one fails and may have damaged the workers."""
    waiting = list(folders)
    while waiting:
        with _flower(waiting, log) as flower_ended:
            while waiting and follow(waiting.pop(0), flower_ended, log, watch):
                pass


@contextmanager
def _flower(folders: Sequence[RunFolder], log: Path) -> Iterator[Callable[[], bool]]:
    """A private SuperLink on a free loopback port, with one Flower run on it."""
    configs, port = [folder.config() for folder in folders], free_port()
    federation = f"num-supernodes={max(c.clients for c in configs)} client-resources-num-cpus=1"
    if not os.environ.get("RAY_ADDRESS"):
        federation += f" init-args-num-cpus={_workers(configs)}"
    serve = [program("flower-superlink"), "--insecure", "--simulation"]
    serve += ["--disable-runtime-dependency-installation", "--host=127.0.0.1", f"--port={port}"]
    with ExitStack() as stack:
        output = stack.enter_context(log.open("ab"))
        link = stack.enter_context(kept(serve, output=output))
        while not (link.listens(port) or link.ended):
            time.sleep(0.1)
        scratch = scratch_folder()
        (scratch / "config.toml").write_text(
            f'[superlink]\ndefault = "own"\n[superlink.own]\naddress = "127.0.0.1:{port}"\n'
            "insecure = true\n"
        )
        submit = [program("flwr"), "run", str(write_app(scratch, folders)), "own", "--stream"]
        submit += ["--federation-config", federation]
        run = stack.enter_context(kept(submit, scratch, output=output))
        simulation: list[psutil.Process] = []

        def ended() -> bool:
            # Flower would take a minute to notice that the simulation's process was killed.
            simulation[:] = simulation or _simulation_process(link)
            return link.ended or run.ended or not all(map(is_alive, simulation))

        yield ended


def _simulation_process(link: Kept) -> list[psutil.Process]:
    for process in link.descendants():
        with suppress(psutil.Error):
            if any(part.endswith("flwr-simulation") for part in process.cmdline()):
                return [process]
    return []


def _workers(configs: Sequence[Config]) -> int:
    """One for each core, as far as memory, GPUs and the clients of a round go."""
    memory_each = (3 if any(is_text(config.dataset) for config in configs) else 1) << 30
    limits = [
        cores(),
        max(config.sampled_of(config.clients) for config in configs),
        psutil.virtual_memory().available // memory_each - 1,
    ]
    if any(config.device != "cpu" for config in configs) and shutil.which("nvidia-smi"):
        import torch

        limits.append(WORKERS_PER_GPU * torch.cuda.device_count() or limits[0])
    return max(1, min(limits))
