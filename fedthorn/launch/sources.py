"""This package's own files, wherever it is installed or unpacked."""

import hashlib
from functools import cache
from pathlib import Path

import fedthorn

_FOLDERS = ("strategies", "detectors", "server_app", "client_app")


def source_files() -> dict[str, Path]:
    """Each file's path inside a plain `fedthorn` package, and where it really is."""
    package = Path(fedthorn.__file__).parent
    home = package if (package / _FOLDERS[0]).is_dir() else package.parent
    found = {}
    for root, folder in [(package, package), *((home, home / name) for name in _FOLDERS)]:
        for path in folder.rglob("*"):
            if path.suffix in (".py", ".json", ".md"):
                found[path.relative_to(root).as_posix()] = path
    return dict(sorted(found.items()))


@cache
def code_digest() -> str:
    digest = hashlib.sha256()
    for name, path in source_files().items():
        digest.update(name.encode() + path.read_bytes())
    return digest.hexdigest()[:12]
