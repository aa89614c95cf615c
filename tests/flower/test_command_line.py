"""`fedthorn run` and `compare`, with Flower's real SuperLink and Ray."""

import csv
import shutil
import signal
import subprocess
import sys
import zipfile

from fedthorn.launch.sources import source_files
from fedthorn.runs.folder import RunFolder
from tests.flower.processes import BIN
from tests.support import ROOT, SMALL_BERT, model_bytes, run_here, write_reviews
from tests.tasks.test_images import write_idx

FEDTHORN = BIN / "fedthorn"


def results(folder):
    with (folder / "results.csv").open() as file:
        return list(csv.DictReader(file))


def test_the_demo_shows_the_backdoor_and_the_defense(start, tmp_path):
    arguments = [FEDTHORN, "compare", ROOT / "examples/demo.toml", "--out", "demo"]
    command = start(arguments, tmp_path / "work", FLWR_TELEMETRY_ENABLED="1")
    command.inspect_in_training()
    assert command.finish() == 0, command.output
    fedavg, feddlad, thorn = results(tmp_path / "work/demo")
    assert float(fedavg["attack_success"]) > 0.8
    for defended in (feddlad, thorn):
        assert float(defended["attack_success"]) < 0.15
        assert float(defended["accuracy"]) > 0.9
    assert str(tmp_path / "work/demo/report.html") in command.output
    assert command.named("") == []
    assert len(command.addresses) > 1
    assert command.outside_addresses == set()
    assert command.telemetry == {"0"}

    again = start(arguments, tmp_path / "work")
    assert again.finish() == 0
    assert "Keeping 3 finished run(s)" in again.output
    assert again.family == {again.process}


def test_each_model_completes_a_round(start, tmp_path):
    write_idx(tmp_path / "data")
    settings = [
        "dataset=mnist",
        f"data-dir={tmp_path / 'data'}",
        "clients=3",
        "fraction-train=1",
        "rounds=1",
    ]
    models = "model=small-cnn,cnn-mnist,cnn-fashion,vgg9"
    command = start(
        [
            FEDTHORN,
            "compare",
            *settings,
            "partition=iid",
            "samples-per-client=4",
            models,
            "--out",
            "out",
        ],
        tmp_path / "work",
    )
    assert command.finish() == 0, command.output
    for row in results(tmp_path / "work/out"):
        (record,) = RunFolder(tmp_path / "work/out" / row["folder"]).records()
        assert record["updated"]
        assert {client["status"] for client in record["clients"]} == {"aggregated"}
    assert len(results(tmp_path / "work/out")) == 4


def test_own_files_reach_flower_and_one_failed_run_spares_the_rest(start, tmp_path):
    work = shutil.copytree(ROOT / "examples/plugins", tmp_path / "work")
    (work / "torch.py").write_text("raise SystemExit('a stray file must not replace a library')")
    (work / "faulty.py").write_text(
        "class Faulty:\n    def __call__(self, updates, round): 1 / 0\n"
    )
    settings = ["clients=5", "partition=iid", "rounds=2", "attack=sign_flip:SignFlip(scale=20)"]
    defenses = "defense=norm_filter:NormFilter(factor=3),faulty:Faulty,fedavg"
    command = start([FEDTHORN, "compare", *settings, defenses, "--out", "out"], work)
    assert command.finish() == 1
    assert "ZeroDivisionError" in command.output
    assert "Traceback" not in command.output
    own, faulty, fedavg = results(work / "out")
    assert [row["status"] for row in (own, faulty, fedavg)] == ["completed", "failed", "completed"]
    assert (own["detection_precision"], own["detection_recall"]) == ("1.0", "1.0")
    assert float(own["accuracy"]) > 0.8 > 0.3 > float(fedavg["accuracy"])


def test_a_run_survives_ctrl_c_a_dead_worker_and_sigkill(start, tmp_path):
    """Each ends the run and leaves nothing behind. Resumed, it equals a run that nothing hit."""
    settings = {
        "clients": 4,
        "rounds": 60,
        "local-epochs": 1,
        "defense": "foolsgold",
        "device": "cpu",
    }
    out = RunFolder(tmp_path / "work/out")
    command = start(
        [FEDTHORN, "run", *(f"{k}={v}" for k, v in settings.items()), "--out", "out"],
        tmp_path / "work",
    )
    command.until_round(out.path)
    rival = start([FEDTHORN, "run", "--out", "out", "--resume"], tmp_path / "work")
    command.process.send_signal(signal.SIGSTOP)
    (simulation,) = command.named("flwr-simulation")
    simulation.suspend()
    assert rival.finish() == 2
    assert "Another fedthorn command" in rival.output
    command.process.send_signal(signal.SIGINT)
    command.process.send_signal(signal.SIGCONT)
    assert command.finish() == 130
    assert command.named("") == []
    assert out.summary()["status"] == "interrupted"

    def resumed():
        done = len(out.records())
        command = start([FEDTHORN, "run", "--out", "out", "--resume"], tmp_path / "work")
        command.until(lambda: len(out.records()) > done or command.process.poll() is not None)
        return command

    command = resumed()
    command.named("ray::ClientAppActor")[0].kill()
    assert command.finish() == 1
    assert "worker died" in command.output
    assert command.named("") == []

    command = resumed()
    command.process.kill()
    command.until(lambda: not command.survivors)

    assert resumed().finish() == 0
    assert [record["round"] for record in out.records()] == list(range(1, 61))
    assert model_bytes(out) == model_bytes(run_here(tmp_path / "whole", **settings))


def test_two_runs_at_once_from_a_built_wheel_and_from_the_checkout(start, tmp_path):
    build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path / "dist", ROOT]
    subprocess.run(build, check=True, capture_output=True)
    (wheel,) = (tmp_path / "dist").glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert {f"fedthorn/{name}" for name in source_files()} <= set(archive.namelist())
        assert {name.split("/")[0].split("-")[0] for name in archive.namelist()} == {"fedthorn"}
    install = ["install", "--no-deps", "--no-index", "--target", tmp_path / "site", wheel]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True, capture_output=True)

    reviews = write_reviews(tmp_path / "reviews.csv")
    text = [
        f"dataset={reviews}",
        f"model={SMALL_BERT}",
        "max-tokens=16",
        "clients=5",
        "rounds=1",
        "gate=default",
    ]
    installed = start(
        [tmp_path / "site/bin/fedthorn", "run", *text],
        tmp_path / "empty",
        PYTHONPATH=str(tmp_path / "site"),
    )
    local = start(
        [FEDTHORN, "run", "clients=2", "rounds=2", "device=cpu", "--out", "out"], tmp_path / "work"
    )
    assert (installed.finish(), local.finish()) == (0, 0), installed.output + local.output

    (folder,) = map(RunFolder, (tmp_path / "empty/runs").iterdir())
    assert folder.records()[0]["gate"]["score"] is not None
    assert (folder.path / "report.html").is_file()
    assert "unprotected" in local.output
    expected = run_here(tmp_path / "alone", clients=2, rounds=2, device="cpu")
    assert model_bytes(RunFolder(tmp_path / "work/out")) == model_bytes(expected)
