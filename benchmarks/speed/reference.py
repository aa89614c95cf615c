"""A round beside a plain loop, and in the reference setting also attacks and the whole command."""

import json
import re
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from statistics import fmean, median
from tempfile import TemporaryDirectory, TemporaryFile
from typing import NamedTuple

import numpy as np

from benchmarks.speed.measuring import print_table
from benchmarks.speed.stock_flower import flwr_run
from benchmarks.speed.whole_runs import FEDTHORN, ROOT
from fedthorn.config.schema import Config
from fedthorn.launch.processes import free_port, program, supervised
from fedthorn.runs.folder import RunFolder
from fedthorn.strategies.numerics.sampling import sampled

ROUNDS, WARM_UP, REPEATS = 12, 2, 2
COLLUDING = ("mimic", "fence", "alie", "ipm", "min-max", "fang", "3dfed")


class Run(NamedTuple):
    """`rounds` are the times from one round's record to the next, so they leave nothing out."""

    seconds: float
    rounds: list[float]
    config: Config
    accuracy: float


def round_time(data_dir: Path | None, only: str) -> None:
    adult = [f"dataset={(data_dir or Path('data')) / 'adult.csv'}", "label-column=income"]
    cases = {
        "The reference setting": [*_reference(data_dir), f"rounds={ROUNDS}"],
        "Digits": ["rounds=20"],
        "Adult": [*adult, "rounds=20"],
        "Breast cancer": ["dataset=breast-cancer", "rounds=60"],
    }
    print_table(
        ["A round", "Plain PyTorch, ms", "fedthorn with `thorn`, ms", "Ratio in each repeat"],
        ([name, *_beside_plain(own)] for name, own in cases.items() if re.search(only, name)),
    )


def _beside_plain(settings: list[str]) -> list[str]:
    """The two take turns, so that noise hits them alike."""
    from benchmarks.speed.plain_loop import round_times

    plain, ours = [], []
    for _ in range(REPEATS):
        run = _ours(*settings, "second-opinion=off")  # which follows the last round
        config = run.config
        count = config.sampled_of(config.clients)
        schedule = [
            sampled(range(config.clients), count, config.seed, n + 1) for n in range(config.rounds)
        ]
        with _examples(config) as folder:
            plain.append(fmean(round_times(folder, schedule)[WARM_UP:]))
        ours.append(fmean(run.rounds[WARM_UP:]))
    ratios = ", ".join(f"{ratio:.2f}" for ratio in np.divide(ours, plain))
    return [*(f"{1000 * median(own):,.0f}" for own in (plain, ours)), ratios]


def colluding(data_dir: Path | None) -> None:
    """`cba` runs before and after, so that a drift in the machine's speed shows."""
    attacks = ["cba", *COLLUDING, "cba"]
    runs = [_ours(*_reference(data_dir), f"rounds={ROUNDS}", f"attack={a}") for a in attacks]
    times = [fmean(run.rounds[WARM_UP:]) for run in runs]
    usual = (times[0] + times[-1]) / 2
    print_table(
        ["Attack", *(f"`{attack}`" for attack in attacks)],
        [
            ["Seconds a round", *(f"{own:.2f}" for own in times)],
            ["Ratio", *(f"{own / usual:.2f}" for own in times)],
        ],
    )


def whole_command(data_dir: Path | None) -> None:
    run = _ours(*_reference(data_dir))
    with _examples(run.config) as folder:
        stock = _stock(run, folder, "client-resources-num-cpus=1")
    rows = {
        "Flower with FedAvg, and one core for a client": stock,
        "`fedthorn run` with its defaults": (run.seconds, run.accuracy),
    }
    print_table(
        ["From the command to its end", "Seconds", "Ratio", "Accuracy"],
        ([way, f"{s:.0f}", f"{s / stock[0]:.2f}", f"{a:.3f}"] for way, (s, a) in rows.items()),
    )


def _reference(data_dir: Path | None) -> list[str]:
    return [str(ROOT / "examples/reference.toml"), *([f"data-dir={data_dir}"] if data_dir else [])]


def _ours(*settings: str) -> Run:
    command = [*FEDTHORN, "run", *settings, "seed=3"]
    with TemporaryDirectory() as out:
        ends, log, size = [time.monotonic()], Path(out, "rounds.jsonl"), 0
        with subprocess.Popen([*command, "--out", out], stdout=subprocess.DEVNULL) as process:
            while process.poll() is None:
                if log.exists() and size < (size := log.stat().st_size):
                    ends += [time.monotonic()] * (log.read_text().count("\n") + 1 - len(ends))
                time.sleep(0.02)
        seconds, folder = time.monotonic() - ends[0], RunFolder(Path(out))
        assert process.returncode == 0
        assert Path(out, "report.html").exists()
        rounds = [after - before for before, after in pairwise(ends)]
        return Run(seconds, rounds, folder.config(), folder.records()[-1]["accuracy"])


@contextmanager
def _examples(config: Config) -> Iterator[str]:
    """A folder with each client's examples and the test set, which the peers get ready-made."""
    import torch

    from fedthorn.tasks.federated_data import prepare
    from fedthorn.tasks.learners import make_learner

    data = prepare(config)
    encode = getattr(make_learner(config, data).model, "one_hot", torch.nn.Identity())
    parts = {**{client: data.share(client) for client in range(config.clients)}, "test": data.test}
    with TemporaryDirectory() as folder:
        for name, part in parts.items():
            inputs = encode(torch.tensor(part.inputs)).numpy()
            np.savez(Path(folder, f"{name}.npz"), inputs=inputs, labels=part.labels)
        sgd = {"lr": config.learning_rate, "momentum": config.momentum}
        settings = {
            "shape": inputs.shape[1:],
            "classes": len(data.classes),
            "epochs": config.local_epochs,
            "batch": config.batch_size,
            "sgd": sgd | {"weight_decay": config.weight_decay},
        }
        Path(folder, "settings.json").write_text(json.dumps(settings))
        yield folder


def _stock(like: Run, folder: str, *federation: str) -> tuple[float, float]:
    """With a SuperLink of its own, as the first `flwr run` starts one."""
    clients, rounds, port = like.config.clients, like.config.rounds, free_port()
    count = like.config.sampled_of(clients)
    config = {"folder": folder, "clients": clients, "sampled": count, "rounds": rounds}
    serve = [program("flower-superlink"), "--insecure", "--simulation", "--host=127.0.0.1"]
    serve += [f"--port={port}", "--disable-runtime-dependency-installation"]
    options = ["--federation-config", " ".join([f"num-supernodes={clients}", *federation])]
    started = time.monotonic()
    with TemporaryFile() as log, supervised(serve, output=log) as link:
        assert link.await_port(port)
        modules = ["stock_simulation_app", "plain_training"]
        output = flwr_run(f"127.0.0.1:{port}", modules, config, *options)
        seconds = time.monotonic() - started
    assert output.count(f"Received {count} results and 0 failures") == rounds, output
    return seconds, float(re.findall(r"round ended with accuracy (\S+)", output)[-1])
