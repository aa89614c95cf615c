"""What every process of a run needs in its environment."""

import os

QUIET = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}


def keep_local() -> None:
    """Switch telemetry off and keep Ray on loopback, here and in every child. Call it early."""
    os.environ.update(QUIET)
    if not os.environ.get("RAY_ADDRESS"):
        # Despite its name, this is also what makes Ray on Linux bind to 127.0.0.1.
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    # Otherwise Ray hides the GPUs from workers that did not reserve one, and they could not share.
    os.environ.setdefault("RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO", "0")
    # Flower's processes talk to each other over HTTP, which must not go through a web proxy.
    exempt = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or "localhost"
    os.environ["no_proxy"] = (
        exempt if "127.0.0.1" in exempt or exempt == "*" else f"{exempt},127.0.0.1"
    )
    os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")
