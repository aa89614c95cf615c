"""The size of the default defense in a checkout: python benchmarks/thorn/size.py [FOLDER]

Lines are all lines, blank ones and comments too. A constant is any number that is written in the
code, named or not, other than 0, 1 and 2. A named 2 counts as well.
"""

import ast
import sys
from collections.abc import Iterator
from pathlib import Path

PARTS = (
    "defenses/thorn/*.py",
    "exemptions.py",
    *(f"stages/{name}.py" for name in ("cap", "overshoot", "momentum", "forget*")),
    *(f"stages/{name}.py" for name in ("reference_fit", "unused_directions")),
)


def constants(source: str) -> Iterator[ast.Constant]:
    tree = ast.parse(source)
    functions = (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef))
    unnamed = {part for function in functions for part in ast.walk(function)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant) and type(node.value) in (int, float):
            plain = (0, 1, 2) if node in unnamed else (0, 1)
            if node.value not in plain:
                yield node


def main(root: Path) -> None:
    files = [file for part in PARTS for file in sorted((root / "strategies").glob(part))]
    sources = {file.name: file.read_text() for file in files}
    for name, source in sources.items():
        print(name, source.count("\n"), [node.value for node in constants(source)])
    whole = "".join(sources.values())
    print(whole.count("\n"), "lines,", len(list(constants(whole))), "constants")


if __name__ == "__main__":
    main(Path(sys.argv[1] if sys.argv[1:] else "."))
