"""Finding users' own modules, in every process of a run."""

import ast
import importlib
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from importlib.machinery import PathFinder
from importlib.util import resolve_name
from pathlib import Path

from fedthorn.config.schema import Config, Mark
from fedthorn.config.specs import chain, is_plugin


def look_in(folder: str) -> None:
    """Search `folder` last, so that a stray `random.py` there cannot replace a library."""
    if folder and folder not in sys.path:
        sys.path.append(folder)
        importlib.invalidate_caches()


def plugin_names(config: Config) -> list[str]:
    """Each `package.module:Name` that the run uses."""
    values = config.to_dict()
    specs = (spec for key in Config.keys_marked(Mark.SPEC) for spec in chain(values[key]))
    return list(filter(is_plugin, [config.model, *(spec.name for spec in specs)]))


def plugin_files(config: Config) -> dict[str, Path]:
    """The source of the run's plugins and of the user's modules that they import, by module.

    Nothing is run to find them. An installed library counts only with the module that is named.
    """
    places = [*filter(None, [config.plugin_dir]), *sys.path]
    named = [name.partition(":")[0] for name in plugin_names(config)]
    waiting, found = list(named), dict[str, Path]()
    while waiting:
        module = waiting.pop()
        ours = module.partition(".")[0] == "fedthorn"
        if module in found or ours or not (path := _source(module, places)):
            continue
        if not _is_installed(path):
            found[module] = path
            waiting += [module.rpartition(".")[0], *_imports(module, path)]
        elif module in named:
            found[module] = path
    return found


def _is_installed(path: Path) -> bool:
    """Also outside this environment, which on a GPU machine often borrows the system's torch."""
    own = (sysconfig.get_path(kind) for kind in ("stdlib", "purelib", "platlib"))
    borrowed = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    return borrowed or any(map(path.is_relative_to, own))


def _source(module: str, places: list[str]) -> Path | None:
    origin = None
    for part in module.split("."):
        if not (spec := part and PathFinder.find_spec(part, places)):
            return None
        origin, places = spec.origin, list(spec.submodule_search_locations or ())
    return Path(origin) if origin and Path(origin).is_file() else None


def _imports(module: str, path: Path) -> Iterator[str]:
    package = module if path.stem == "__init__" else module.rpartition(".")[0]
    with suppress(SyntaxError, ValueError, ImportError):  # importing it names the fault
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                origin = resolve_name("." * node.level + (node.module or ""), package)
                yield from (origin, *(f"{origin}.{alias.name}" for alias in node.names))
