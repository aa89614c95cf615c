"""Data of a given size, written once into the current folder."""

import runpy
from pathlib import Path

import pandas

from benchmarks.speed.whole_runs import ROOT

EXAMPLES = ROOT / "examples"


def patients(data: Path, count: int) -> Path:
    if not (path := Path(f"patients-{count}.csv").resolve()).exists():
        runpy.run_path(str(EXAMPLES / "hospitals.py"))["patients"](count).to_csv(path, index=False)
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
