"""Running prepared run folders on Flower's simulation engine, which uses Ray."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from fedthorn.launch.bundle import write_app
from fedthorn.launch.capacity import worker_count
from fedthorn.launch.keeper import is_alive
from fedthorn.launch.processes import Kept, free_port, kept, program, scratch_folder
from fedthorn.launch.watching import Watch, WhyEnded, await_log, follow
from fedthorn.runs.folder import RunFolder


def run_on_ray(folders: Sequence[RunFolder], log: Path, watch: Watch) -> None:
    """Runs share one start of Flower and Ray, unless one fails and may have damaged the workers."""
    waiting = list(folders)
    while waiting:
        with _flower(waiting, log) as why_ended:
            while waiting:
                if not follow(waiting.pop(0), why_ended, log, watch):
                    await_log(why_ended)
                    break


@contextmanager
def _flower(folders: Sequence[RunFolder], log: Path) -> Iterator[WhyEnded]:
    """A private SuperLink on a free loopback port, with one Flower run on it."""
    configs, port = [folder.config() for folder in folders], free_port()
    federation = f"num-supernodes={max(c.clients for c in configs)} client-resources-num-cpus=1"
    if not os.environ.get("RAY_ADDRESS"):
        federation += f" init-args-num-cpus={worker_count(configs)}"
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

        def why_ended() -> str | None:
            # Flower would take a minute to notice that the simulation's process was killed.
            simulation[:] = simulation or _simulation_process(link)
            if not all(map(is_alive, simulation)):
                return "The server's process ended, perhaps killed for lack of memory"
            if link.ended:
                return "Flower's SuperLink stopped"
            return "Flower ended before the run did" if run.ended else None

        yield why_ended


def _simulation_process(link: Kept) -> list[psutil.Process]:
    for process in link.descendants():
        with suppress(psutil.Error):
            if any(part.endswith("flwr-simulation") for part in process.cmdline()):
                return [process]
    return []
