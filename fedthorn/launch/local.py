"""Starting the local engine, which works through prepared run folders on this machine's cores."""

import json
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self

import fedthorn
from fedthorn.launch.capacity import share_machine
from fedthorn.launch.processes import Kept, kept, scratch_folder
from fedthorn.launch.watching import Runner, Watch, await_log, follow
from fedthorn.runs.files import write_text
from fedthorn.runs.folder import RunFolder

# Slow to import, and safe to import before a fork. Users' plugins may be neither.
_SHARED_IMPORTS = ("torch", "torchvision", "transformers")
_VARIABLES = {
    "PYTHONUNBUFFERED": "1",
    # Otherwise asking whether there is a GPU initialises CUDA, which rules out a fork.
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
    # Otherwise a server's idle threads spin on the cores that its workers need.
    "OMP_WAIT_POLICY": "PASSIVE",
}


@dataclass(frozen=True)
class Batch:
    """What the engine is told. Each of the `runs` is a folder and its number of workers."""

    modules: Sequence[str]
    runs: Sequence[tuple[str, int]] = field(default=())
    at_once: int = 1
    log: str = ""

    def write(self, path: Path) -> Path:
        write_text(path, json.dumps(asdict(self)))
        return path

    @classmethod
    def read(cls, path: Path) -> Self:
        return cls(**json.loads(path.read_text(encoding="utf-8")))


@contextmanager
def local_engine() -> Iterator[Runner]:
    """The engine begins its imports at once. The runner can be used one time."""
    scratch = scratch_folder()
    early, final = Batch(_slow_imports()).write(scratch / "early.json"), scratch / "batch.json"
    command = [sys.executable, "-P", "-m", "fedthorn.server_app.engines.host", early, final]
    variables = _VARIABLES | {"PYTHONPATH": _import_path()}
    with (
        Path(os.devnull).open("wb") as nowhere,
        kept(command, scratch, output=nowhere, variables=variables) as host,
    ):

        def run(folders: Sequence[RunFolder], log: Path, watch: Watch) -> None:
            at_once, workers = share_machine([folder.config() for folder in folders])
            runs = list(zip((str(f.path.resolve()) for f in folders), workers, strict=True))
            log.touch()
            Batch(_slow_imports(), runs, at_once, str(log.resolve())).write(final)
            try:
                completed = [follow(f, lambda: _why_ended(host), log, watch) for f in folders]
                if not all(completed):
                    await_log(lambda: _why_ended(host))
            finally:
                host.end()

        yield run


def _why_ended(host: Kept) -> str | None:
    return "The local engine's process was killed" if host.ended else None


def _slow_imports() -> list[str]:
    """Whatever checking the runs has needed here, the server and every worker will need too."""
    return [name for name in list(sys.modules) if name.partition(".")[0] in _SHARED_IMPORTS]


def _import_path() -> str:
    """Where this process found its libraries and this very package."""
    known = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    home = Path(fedthorn.__file__).parent.parent
    checkout = [home] if (home / "pyproject.toml").is_file() else []
    return os.pathsep.join(str(Path(path).resolve()) for path in (*checkout, *known) if path)
