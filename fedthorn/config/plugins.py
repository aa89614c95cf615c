"""Finding users' own modules, in every process of a run."""

import importlib
import sys


def look_in(folder: str) -> None:
    """Search `folder` last, so that a stray `random.py` there cannot replace a library."""
    if folder and folder not in sys.path:
        sys.path.append(folder)
        importlib.invalidate_caches()
