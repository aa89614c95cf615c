"""Made-up scans, with a ring, a spot or nothing in them: python examples/make_scans.py FOLDER

They are 12-bit PNG files of unequal sizes, in a folder for each class, for examples/scans.toml.
"""

import sys
from pathlib import Path

import numpy as np
from PIL import Image

CLASSES = ("clear", "ring", "spot")
COUNTS = {"train": 400, "test": 100}


def scan(finding: str, rng: np.random.Generator) -> Image.Image:
    height, width = rng.integers(48, 65, 2)
    down, across = np.indices((height, width))
    distance = np.hypot(down - rng.uniform(14, height - 14), across - rng.uniform(14, width - 14))
    radius = rng.uniform(6, 11)
    shown = {"clear": 0, "ring": abs(distance - radius) < 2, "spot": distance < radius}[finding]
    values = rng.normal(rng.uniform(900, 1500), 300, (height, width)) + 1100 * shown
    return Image.fromarray(values.clip(0, 4095).astype(np.uint16))


def write_scans(root: Path) -> None:
    rng = np.random.default_rng(0)
    root.mkdir(parents=True)
    for split, count in COUNTS.items():
        for finding in CLASSES:
            (root / split / finding).mkdir(parents=True)
            for number in range(count):
                scan(finding, rng).save(root / split / finding / f"{number:03}.png")


if __name__ == "__main__":
    if len(sys.argv) != 2 or Path(sys.argv[1]).exists():
        sys.exit("Name a new folder: python examples/make_scans.py scans")
    write_scans(Path(sys.argv[1]))
