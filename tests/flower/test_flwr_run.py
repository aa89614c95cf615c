"""Flower's own command line. uv is offline here, so a run that tried to download would fail."""

import re
from pathlib import Path

from fedthorn.runs.folder import RunFolder
from tests.flower.processes import BIN, private_flower
from tests.support import ROOT


def flwr_run(start, tmp_path, first_words, *arguments):
    """The finished command, and the variables that reach its background SuperLink."""
    for attempt in range(3):
        variables = private_flower(tmp_path / f"home{attempt}")
        command = start([BIN / "flwr", "run", *arguments], tmp_path / "work", **variables)
        command.inspect_in_training()
        command.finish()
        # Flower's start-up has fixed deadlines, which it can miss while other tests load the cores.
        if first_words in command.output:
            return command, variables
    raise AssertionError(f"The app never started:\n{command.output}")


def test_this_project_is_a_flower_app(start, tmp_path):
    plain, variables = flwr_run(start, tmp_path, "writing to", ROOT, "--stream")
    folder = RunFolder(Path(re.search(r"writing to (\S+)", plain.output)[1]))
    assert folder.summary()["status"] == "completed", plain.output
    assert folder.config().clients == 2
    assert (folder.path / "report.html").is_file()
    assert "unprotected" in plain.output
    assert "num-supernodes=20" in plain.output
    assert len(plain.addresses) > 1
    assert plain.outside_addresses == set()

    run = [BIN / "flwr", "run", ROOT, "--stream", "--run-config", "clients=7"]
    mismatched = start(run, tmp_path / "work", **variables)
    mismatched.finish()
    assert "flwr run . --stream --federation-config 'num-supernodes=7" in mismatched.output


def test_the_strategies_work_in_someone_elses_app(start, tmp_path):
    nodes = ["--federation-config", "num-supernodes=8 client-resources-num-cpus=1"]
    command, _ = flwr_run(
        start, tmp_path, "[ROUND 1/", ROOT / "examples/flower-app", "--stream", *nodes
    )
    accuracy = {
        name: float(value)
        for name, value in re.findall(r"(\w+): accuracy ([\d.]+)", command.output)
    }
    assert accuracy.keys() == {"fedavg", "thorn", "feddlad", "median", "gate"}, command.output
    assert accuracy.pop("fedavg") < 0.3
    assert min(accuracy.values()) > 0.85
    assert re.search(r"client \d+ rejected: outlier factor ranks 8 of 8", command.output)
