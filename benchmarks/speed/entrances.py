"""Every command and public function, on a usual input and on one ten times its size."""

import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import chdir, contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from benchmarks.speed import entrances_python
from benchmarks.speed.entrances_inputs import write_images, write_table
from benchmarks.speed.measuring import print_table
from benchmarks.tasks import inputs
from benchmarks.tasks.cost import Cost, cost, use_one_core
from fedthorn.launch.processes import free_port, supervised

FEDTHORN = [sys.executable, "-m", "fedthorn"]


class Command(NamedTuple):
    """In `line`, {n} is the size, and a word that names an input or an `out` is made first."""

    line: str
    usual: int = 0
    unit: str = ""
    out: str = ""


_BRIEF = "rounds=1 local-epochs=1 seed=4"
_SMALL = "clients=6 samples-per-client=32 local-epochs=1"
_NUMBER = "label-column=days target=number drop-columns=complications"
_LABELS = "label-column=complications target=labels drop-columns=days"
_RARE = "label-column=outcome"
_FEW = "--classifiers logistic-regression,xgboost"
COMMANDS = [
    Command("--help"),
    Command("list"),
    Command("run rounds={n} local-epochs=1 seed=4", 4, "rounds", "long"),
    Command(f"run clients={{n}} partition=iid {_BRIEF}", 50, "clients", "crowded"),
    Command(f"run dataset=tall.csv {_BRIEF}", 20_000, "rows", "tall"),
    Command(f"run dataset=wide.csv {_BRIEF}", 100, "columns", "wide"),
    Command(f"run dataset=kinds.csv {_BRIEF}", 3, "classes", "kinds"),
    Command(f"run dataset=photos {_BRIEF}", 1000, "images", "seen"),
    Command(f"run dataset=tall.csv second-opinion=off {_BRIEF}", 20_000, "rows, unchecked", "bare"),
    Command(f"run dataset=tall.csv site-baselines=true {_BRIEF}", 20_000, "rows, baselines", "own"),
    Command(f"run dataset=stays.csv {_NUMBER} {_BRIEF}", 20_000, "rows, a number", "number"),
    Command(f"run dataset=stays.csv {_LABELS} {_BRIEF}", 20_000, "rows, labels", "labels"),
    Command(f"run dataset=payments.csv {_RARE} {_BRIEF}", 20_000, "rows, a rare class", "rare"),
    Command(f"run dataset=strips.npz {_BRIEF}", 1600, "signals", "signals"),
    Command("run --resume --out long", 4, "finished rounds"),
    Command("rollback long --without 0 --to {last}", 4, "rounds", "rolled-back"),
    Command(f"compare rounds=2 seed={{seeds}} {_SMALL}", 4, "runs", "compared"),
    Command(f"compare rounds=2 seed={{seeds}} {_SMALL} --out compared", 4, "finished runs"),
    Command(f"gauntlet dataset=few.csv rounds={{n}} seed=4 {_SMALL}", 1, "round", "gauntlet"),
    Command(f"gauntlet dataset=few.csv draws={{n}} rounds=2 seed=4 {_SMALL}", 1, "draw", "draws"),
    Command("report recorded", 40, "rounds of 100 clients"),
    Command("report compared", 4, "runs"),
    Command("report gauntlet", 1, "round of a gauntlet"),
    Command("predict tall tall.csv", 20_000, "rows", "rows.csv"),
    Command("predict tall tall.csv --unchecked", 20_000, "rows, unchecked", "unchecked.csv"),
    Command("predict number stays.csv", 20_000, "rows, a number", "number.csv"),
    Command("predict labels stays.csv", 20_000, "rows, labels", "labels.csv"),
    Command("predict rare payments.csv", 20_000, "rows, a rare class", "rare.csv"),
    Command("predict signals strips.npz", 1600, "signals", "signals.csv"),
    Command("predict seen photos", 1000, "images", "images.csv"),
    Command("export wide", 100, "columns", "exported"),
    Command("export number", 20_000, "rows, a number", "exported-number"),
    Command("audit number --strict", 20_000, "rows, a number, strict", "audited-number"),
    Command("audit signals --strict", 1600, "signals, strict", "audited-signals"),
    Command("audit kinds", 3, "classes", "audited"),
    Command("audit wide", 100, "columns", "audited-wide"),
    Command("audit long", 4, "rounds on digits", "audited-long"),
    Command("repair kinds --force --max-recall-loss 1", 3, "classes", "repaired"),
    Command("detector collect dataset=few.csv --runs 3 rounds={n}", 2, "rounds", "collected"),
    Command(f"detector train collected {_FEW}", 2, "rounds", "detector.json"),
    Command(f"detector evaluate collected --features peer {_FEW}", 2, "rounds"),
    Command("detector evaluate collected --detector default", 2, "rounds, one detector"),
    Command("deploy init federation {sites} {ports}", 10, "sites"),
    Command("deploy add federation newcomer", 10, "sites"),
    Command("deploy revoke federation site-0", 10, "sites"),
    Command("deploy status federation", 10, "sites"),
    Command("deploy ping federation", 10, "sites"),
]
INPUTS: dict[str, Callable[[Path, int], object]] = {
    "tall.csv": lambda path, times: write_table(path, 20_000 * times),
    "wide.csv": lambda path, times: write_table(path, 2000, columns=100 * times),
    "kinds.csv": lambda path, times: write_table(path, 3000, classes=3 * times),
    "few.csv": lambda path, times: write_table(path, 600),
    "stays.csv": lambda path, times: inputs.stays(Path(), 20_000 * times).rename(path),
    "payments.csv": lambda path, times: inputs.payments(Path(), 20_000 * times).rename(path),
    "strips.npz": lambda path, times: inputs.strips(Path(), 1600 * times).rename(path),
    "photos": lambda path, times: write_images(path, 1000 * times),
    "recorded": lambda path, times: entrances_python.recorded(path, 40 * times, clients=100),
    "federation": lambda path, times: _cost(_FEDERATION, times),
}
_FEDERATION = next(command for command in COMMANDS if command.line.startswith("deploy init"))


def measure(only: str, keep_in: Path | None = None) -> None:
    """Of the rows whose first two cells match `only`."""
    use_one_core()
    rows = [(_title(c), c.usual, c.unit, partial(_cost, c)) for c in COMMANDS]
    rows += [
        (name, call.usual, call.unit, partial(entrances_python.cost, name))
        for name, call in entrances_python.CALLS.items()
    ]
    with TemporaryDirectory() as scratch:
        print_table(
            ["Entrance", "Usual input", "Seconds", "At 10 x", "MB", "At 10 x"],
            (
                _row(keep_in or Path(scratch), *row)
                for row in rows
                if re.search(only, f"{row[0]} {row[2]}")
            ),
        )


def _row(root: Path, title: str, usual: int, unit: str, run: Callable[[int], Cost]) -> list[str]:
    seconds, megabytes = ["", ""], ["", ""]
    for at, times in enumerate((1, 10) if usual else (1,)):
        (folder := root / f"times-{times}").mkdir(parents=True, exist_ok=True)
        with chdir(folder):
            found = run(times)
        seconds[at], megabytes[at] = f"{found.cpu_seconds:.2f}", f"{found.megabytes:,.0f}"
    return [f"`{title}`", f"{usual:,} {unit}" if usual else "", *seconds, *megabytes]


def _title(command: Command) -> str:
    words = command.line.split()
    return " ".join(words[: 2 if words[0] in ("detector", "deploy") else 1])


def _cost(command: Command, times: int) -> Cost:
    size = command.usual * times
    words = command.line.format(
        n=size,
        last=size - 1,
        seeds=",".join(str(4 + seed) for seed in range(size)),
        sites=" ".join(f"site-{number}" for number in range(size)),
        ports=f"--port {free_port()} --control-port {free_port()}",
    ).split()
    makers = {other.out: other for other in COMMANDS if other.out}
    for name in (word.removeprefix("dataset=") for word in words[1:]):
        if name in makers and not Path(name).exists():
            _cost(makers[name], times)
        elif name in INPUTS and not Path(name).exists() and command is not _FEDERATION:
            INPUTS[name](Path(name), times)
    arguments = [*FEDTHORN[1:], *words, *(["--out", command.out] if command.out else [])]
    if _title(command) not in ("deploy status", "deploy ping"):
        return cost(*arguments)
    with _serving():
        return entrances_python.apart(cost, *arguments)  # or it would wait for the server too


@contextmanager
def _serving() -> Iterator[None]:
    with (
        Path("server.log").open("wb") as log,
        supervised(
            [*FEDTHORN, "deploy", "server", "federation"], cwd=Path.cwd(), output=log
        ) as server,
    ):
        for question in ("ping", "status"):
            command = [*FEDTHORN, "deploy", question, "federation"]
            while subprocess.run(command, capture_output=True).returncode:
                if server.ended:
                    raise SystemExit(Path("server.log").read_text())
                time.sleep(2)
        yield
