"""Made-up ECG strips from four hospitals: python examples/make_ecg.py ecg.npz

Each has two leads of 2.5 seconds at 100 Hz, in millivolts, for examples/ecg.toml. Beside the class
in `labels`, the file has a number, `rate`, and several labels at once, `findings`.
"""

import sys
from pathlib import Path

import numpy as np

CLASSES = ("normal", "raised-st", "wide-qrs")
# Each hospital's gain and noise.
HOSPITALS = {"north": (1.0, 0.06), "east": (0.8, 0.04), "south": (1.2, 0.1), "west": (1.0, 0.12)}
PATIENTS, STRIPS = 150, 4
TIME = np.arange(250) / 100


def strip(kind: str, rate: float, heights: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A beat is a sum of bumps: P, Q, R, S, the ST segment and T."""
    wide = rng.uniform(1.5, 2.3) if kind == "wide-qrs" else rng.uniform(0.8, 1.3)
    raised = rng.uniform(0.12, 0.3) if kind == "raised-st" else rng.normal(0, 0.03)
    places = np.array([-0.18, -0.03 * wide, 0, 0.035 * wide, 0.13, 0.27])
    widths = np.array([0.025, 0.01 * wide, 0.012 * wide, 0.012 * wide, 0.05, 0.05])
    beats = (np.arange(-1, 7) + rng.uniform() + rng.normal(0, 0.02, 8)) * 60 / rate
    offsets = TIME[:, None, None] - beats[:, None] - places
    bumps = np.exp(-0.5 * (offsets / widths) ** 2).sum(axis=1)
    wander = rng.normal(0, 0.08, (2, 1)) * np.sin(2 * TIME + rng.uniform(0, 6.3))
    return (heights + raised * np.eye(6)[4]) @ bumps.T + wander


def make_ecg(patients: int = PATIENTS) -> dict[str, np.ndarray]:
    rng, rows = np.random.default_rng(0), []
    usual = np.array([[0.12, -0.1, 1.0, -0.2, 0, 0.3], [0.08, -0.05, 0.5, -0.5, 0, 0.2]])
    for site, (gain, noise) in HOSPITALS.items():
        for patient in range(patients):
            kind, heights = rng.choice(CLASSES), usual * rng.uniform(0.7, 1.3, usual.shape)
            for rate in rng.uniform(50, 120, STRIPS):
                signal = gain * strip(kind, rate, heights, rng) + rng.normal(0, noise, (2, 250))
                findings = [rate > 100, kind == "raised-st", kind == "wide-qrs"]
                rows.append((np.float32(signal), kind, site, f"{site}-{patient}", rate, findings))
    names = ("inputs", "labels", "site", "patient_id", "rate", "findings")
    arrays = dict(zip(names, map(np.array, zip(*rows, strict=True)), strict=True))
    return arrays | {"label_names": np.array(["fast", *CLASSES[1:]])}


if __name__ == "__main__":
    if len(sys.argv) != 2 or not sys.argv[1].endswith(".npz") or Path(sys.argv[1]).exists():
        sys.exit("Name a new file: python examples/make_ecg.py ecg.npz")
    np.savez(sys.argv[1], **make_ecg())
