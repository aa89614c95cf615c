"""What every process of a run needs in its environment."""

import json
import os
import signal
import sys

from fedthorn.errors import InputError

QUIET = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
# Otherwise Ray hides the GPUs from workers that did not reserve one, and they could not share.
_SHARED_GPUS = {"RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0"}
# Names the file in which a ServerApp on Ray leaves its process id for the command.
PID_FILE_VARIABLE = "FEDTHORN_PID_FILE"


def check_platform() -> None:
    if sys.version_info >= (3, 14):
        raise InputError(
            "fedthorn needs Python 3.11, 3.12 or 3.13: libraries that it relies on fail on 3.14. "
            "Install it in an environment of one of those: make setup PYTHON=python3.13"
        )
    if sys.platform == "win32" or not hasattr(signal, "SIGHUP"):
        raise InputError(
            "The fedthorn command needs Linux or macOS. On Windows, run it inside WSL 2 "
            "(wsl --install) or Docker."
        )


def keep_local() -> None:
    """Switch telemetry off and keep Ray on loopback, here and in every child. Call it early."""
    os.environ.update(QUIET)
    if not os.environ.get("RAY_ADDRESS"):
        # Despite its name, this is also what makes Ray on Linux bind to 127.0.0.1.
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
        # Ray would keep 4 kB about every turn, for a dashboard that does not run.
        os.environ.setdefault("RAY_task_events_report_interval_ms", "0")
    for name, value in _SHARED_GPUS.items():
        os.environ.setdefault(name, value)
    # A cluster's workers inherit nothing from us, so Ray must hand them these with the job.
    job = {"runtime_env": {"env_vars": QUIET | _SHARED_GPUS}}
    os.environ.setdefault("RAY_JOB_CONFIG_JSON_ENV_VAR", json.dumps(job))
    # Flower's processes talk to each other over HTTP, which must not go through a web proxy.
    exempt = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or "localhost"
    os.environ["no_proxy"] = (
        exempt if "127.0.0.1" in exempt or exempt == "*" else f"{exempt},127.0.0.1"
    )
    os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")
