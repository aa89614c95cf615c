"""Data of a given size, written once into the current folder."""

import runpy
from functools import partial
from pathlib import Path

import numpy as np
import pandas

from benchmarks.speed.whole_runs import ROOT

EXAMPLES = ROOT / "examples"


def made_up(script: str, name: str, data: Path, count: int) -> Path:
    """A table from the function of that `name` in one of the examples."""
    if not (path := Path(f"{name}-{count}.csv").resolve()).exists():
        runpy.run_path(str(EXAMPLES / script))[name](count).to_csv(path, index=False)
    return path


patients = partial(made_up, "hospitals.py", "patients")
stays = partial(made_up, "stays.py", "stays")
payments = partial(made_up, "payments.py", "payments")


def strips(data: Path, count: int) -> Path:
    if not (path := Path(f"strips-{count}.npz").resolve()).exists():
        arrays = runpy.run_path(str(EXAMPLES / "make_ecg.py"))["make_ecg"](count // 16)
        np.savez(path, inputs=arrays["inputs"], labels=arrays["labels"])
    return path


def photos(data: Path, count: int) -> Path:
    """Links to CIFAR-10, with a sixth of them in the test split."""
    if not (path := Path(f"photos-{count}").resolve()).exists():
        for split, sixths in (("train", 5), ("test", 1)):
            for class_ in (data / "cifar10" / split).iterdir():
                (copy := path / split / class_.name).mkdir(parents=True)
                for file in sorted(class_.iterdir())[: count * sixths // 60]:
                    (copy / file.name).symlink_to(file)
    return path


def reviews(data: Path, count: int) -> Path:
    return _sample(data / "imdb.csv", count)


def questions(data: Path, count: int) -> Path:
    return _sample(all_questions(), count)


def all_questions() -> Path:
    if not (path := Path("questions.csv")).exists():
        runpy.run_path(str(EXAMPLES / "make_questions.py"))
    return path


def _sample(table: Path, count: int) -> Path:
    if not (path := Path(f"{table.stem}-{count}.csv").resolve()).exists():
        pandas.read_csv(table).sample(count, random_state=0).to_csv(path, index=False)
    return path
