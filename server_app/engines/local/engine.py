"""Starting the local engine, which works through prepared run folders on this machine's cores."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import NamedTuple

from fedthorn.config.schema import Config
from fedthorn.data.examples import Shape
from fedthorn.errors import InputError
from fedthorn.launch.capacity import share_machine
from fedthorn.launch.preflight import Trial, try_here
from fedthorn.launch.processes import Supervised, supervised
from fedthorn.launch.watching import Runner, Watch, await_log, follow, is_unfinished
from fedthorn.runs.folder import RunFolder
from fedthorn.server_app.engines.local.requests import Batch, TrialRequest, slow_imports

_HOST_MODULE = "fedthorn.server_app.engines.local.host"
_VARIABLES = {
    "PYTHONUNBUFFERED": "1",
    # Otherwise asking whether there is a GPU initialises CUDA, which rules out a fork.
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
    # Otherwise a server's idle threads spin on the cores that its workers need.
    "OMP_WAIT_POLICY": "PASSIVE",
    # Otherwise glibc hands a step's tensors back to the system, and the next step faults them in.
    # These are the limits that it reaches by itself once a larger block has been freed.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(64 << 20),
}


class Engine(NamedTuple):
    """`trial` is for before `run`."""

    run: Runner
    trial: Trial = try_here


@contextmanager
def local_engine(modules: Sequence[str] = ()) -> Iterator[Engine]:
    """The engine begins its imports, `modules` too, at once. The runner can be used one time."""
    with _Host.started(modules) as first:

        def run(folders: Sequence[RunFolder], log: Path, watch: Watch) -> None:
            waiting = list(folders)
            first.work_through(waiting, log, watch)
            while waiting:
                with _Host.started(modules) as host:
                    host.work_through(waiting, log, watch)

        yield Engine(run, first.try_model)


@dataclass(frozen=True)
class _Host:
    process: Supervised
    pipe: Connection

    @classmethod
    @contextmanager
    def started(cls, modules: Sequence[str]) -> Iterator["_Host"]:
        ours, theirs = Pipe()
        shared = [theirs.fileno()]
        command = [sys.executable, "-P", "-m", _HOST_MODULE, str(theirs.fileno())]
        variables = _VARIABLES | {"PYTHONPATH": _import_path()}
        with (
            ours,
            Path(os.devnull).open("wb") as nowhere,
            supervised(command, output=nowhere, variables=variables, pass_fds=shared) as process,
        ):
            theirs.close()  # so that ours closes when the host dies
            with suppress(OSError):
                ours.send([*modules, *slow_imports()])
            yield cls(process, ours)

    def try_model(self, config: Config, shape: Shape, classes: int) -> None:
        """The host imports torch anyway, so the command need not, unless the host has died."""
        try:
            self.pipe.send(TrialRequest(config.to_dict(), shape, classes))
            refusal = self.pipe.recv()
        except (EOFError, OSError):
            return try_here(config, shape, classes)
        if refusal:
            raise InputError(refusal)

    def work_through(self, waiting: list[RunFolder], log: Path, watch: Watch) -> None:
        """Take each run off the list as it ends. If the host dies, that costs only one of them."""
        unfinished = [folder for folder in waiting if is_unfinished(folder)]
        at_once, workers = share_machine([folder.config() for folder in unfinished])
        runs = list(zip((f.path.resolve() for f in unfinished), workers, strict=True))
        log.touch()
        with suppress(OSError):  # `follow` reports a host that has died
            self.pipe.send(Batch(slow_imports(), runs, at_once, log.resolve()))
        all_completed = True
        try:
            while waiting:
                if not all_completed and self.process.ended and is_unfinished(waiting[0]):
                    break
                all_completed &= follow(waiting.pop(0), self._why_ended, log, watch)
            if not all_completed:
                await_log(self._why_ended)
        finally:
            self.process.end()

    def _why_ended(self) -> str | None:
        return "The local engine's process was killed" if self.process.ended else None


def _import_path() -> str:
    """The engine works in another folder, where a relative path would mean something else."""
    paths = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    return os.pathsep.join(str(Path(path).resolve()) for path in paths if path)
