"""The ServerApp's entry point: one run from the run config, or a batch of prepared run folders."""

import json
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from flwr.app import Context, Message, UserConfig
from flwr.serverapp import Grid, ServerApp

from fedthorn.config.schema import Config
from fedthorn.config.settings import without_auto
from fedthorn.errors import InputError, RunError
from fedthorn.launch import environment
from fedthorn.launch.capacity import gpu_limit
from fedthorn.launch.fingerprints import fingerprints
from fedthorn.launch.flower_internals import is_simulation
from fedthorn.launch.preflight import preflight
from fedthorn.launch.resolve import resolve
from fedthorn.launch.unused_keys import check_keys_used
from fedthorn.reporting.report import write_report
from fedthorn.runs.files import exclusively, is_held, write_text
from fedthorn.runs.folder import RunFolder, fresh_path
from fedthorn.runs.resuming import check_usable, resumed_settings
from fedthorn.server_app.engines.deployed.sites import Deployed, online_sites
from fedthorn.server_app.engines.ray.nodes import few_at_a_time, find_partitions, queue_limit
from fedthorn.server_app.engines.simulated import Simulated
from fedthorn.server_app.experiment import run_experiment
from fedthorn.server_app.progress import RunProgress

environment.keep_local()

log = logging.getLogger("flwr")

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    settings = dict(context.run_config)
    if batch := settings.pop("batch"):
        _run_batch(grid, json.loads(str(batch)))
        return
    try:
        _run_one(grid, settings)
    except (InputError, RunError) as error:
        log.error("fedthorn: %s", error)
        raise error.with_traceback(None) from None


def _run_batch(grid: Grid, paths: list[str]) -> None:
    """Runs share one Flower run, and so one start of Ray. The command restarts it on a failure."""
    if pid_file := os.environ.get(environment.PID_FILE_VARIABLE):
        write_text(Path(pid_file), str(os.getpid()))
    try:
        _, train = _connect(grid, workers_fit=True)
    except RunError as error:
        RunFolder(Path(paths[0])).fail(str(error))
        raise
    for path in paths:
        train(RunFolder(Path(path)))


def _run_one(grid: Grid, run_config: UserConfig) -> None:
    settings, deployed = without_auto(run_config), not is_simulation(grid)
    out, resume = settings.pop("out", None), settings.pop("resume") is True
    folder = RunFolder(Path(str(out)).expanduser().resolve()) if out else None
    if resume and not folder:
        raise InputError("resume=true needs out to name the folder of an earlier run.")
    if resume and folder:
        settings = resumed_settings(folder, settings)
    nodes, train = _connect(grid, workers_fit=bool(os.environ.get("RAY_ADDRESS")))
    config = resolve({"clients": max(nodes, 1)} | settings)
    if not resume:
        check_keys_used([config])
    if not deployed and config.clients != nodes:
        raise InputError(
            f"clients={config.clients}, but Flower simulates {nodes} nodes. "
            f"Use: flwr run . --stream {_nodes_option(config.clients)}"
        )
    preflight(config, deployed=deployed)

    folder = folder or RunFolder(fresh_path("run").resolve())
    with exclusively(folder.path):
        content = fingerprints(config)
        check_usable(folder, config, resume=resume, deployed=deployed, content=content)
        folder.begin(config, content)
        log.info("fedthorn: writing to %s", folder.path)
        try:
            train(folder)
        finally:
            log.info("fedthorn: the report is %s", write_report(folder.path))
    if not deployed and nodes < 3:
        log.warning(
            "fedthorn: %d nodes are too few for a defense. For more, add %s",
            nodes,
            _nodes_option(20),
        )


def _connect(grid: Grid, *, workers_fit: bool) -> tuple[int, Callable[[RunFolder], None]]:
    """How many nodes there are, and what trains a run on them.

    `workers_fit` if our command or a cluster's owner chose their number, with the GPUs in mind.
    """
    if not is_simulation(grid):
        return len(online_sites(grid)), partial(run_deployed, grid)
    nodes = find_partitions(grid)

    def simulated(config: Config, memory: Mapping[str, Any]) -> Simulated:
        at_once = (None if workers_fit else gpu_limit([config])) or queue_limit()

        def send(messages: Sequence[Message], timeout: float) -> list[Message]:
            return few_at_a_time(grid, messages, at_once, timeout)

        return Simulated(send, nodes, config, memory)

    return len(nodes), partial(run_experiment, simulated)


def run_deployed(grid: Grid, folder: RunFolder) -> None:
    progress = RunProgress(folder, grid.run.run_id)
    progress.show([])
    try:
        run_experiment(partial(Deployed, grid, show=progress.show), folder)
    finally:
        if not is_held(folder.path):  # the command that would write the last report is gone
            progress.report()


def _nodes_option(count: int) -> str:
    return f"--federation-config 'num-supernodes={count} client-resources-num-cpus=1'"
