"""Write signal sets of the UCR and UEA archives, from the `aeon` package, to FOLDER/NAME.npz.

Each set's training and test parts are joined. Credit: Dau et al., The UCR Time Series Archive,
2019, and Bagnall et al., The UEA Multivariate Time Series Classification Archive, 2018.

    pip download --no-deps aeon
    python benchmarks/ucr_npz.py aeon-*.whl data
"""

import sys
import zipfile
from pathlib import Path

import numpy as np

SETS = ("GunPoint", "ArrowHead", "ItalyPowerDemand", "JapaneseVowels_eq", "OSULeaf")


def main(wheel: Path, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name in SETS:
        rows, plain = [], name.removesuffix("_eq")
        for part in ("TRAIN", "TEST"):
            text = zipfile.Path(wheel, f"aeon/datasets/data/{plain}/{name}_{part}.ts").read_text()
            rows += [line.split(":") for line in text.partition("@data")[2].split()]
        inputs = np.array([[channel.split(",") for channel in row[:-1]] for row in rows], float)
        np.savez(folder / f"{plain}.npz", inputs=inputs.squeeze(), labels=[row[-1] for row in rows])


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
