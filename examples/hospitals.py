"""Write a made-up table of patients from six unlike hospitals, to try fedthorn on.

python examples/hospitals.py patients.csv
fedthorn run dataset=patients.csv label-column=outcome 'partition=column(name=hospital)'
"""

import sys

import numpy as np
import pandas

HOSPITALS = ["Central", "Children's", "East", "Harbour", "North", "University"]


def patients(count: int = 6000, seed: int = 0) -> pandas.DataFrame:
    rng = np.random.default_rng(seed)
    hospital = rng.choice(len(HOSPITALS), count, p=[0.3, 0.1, 0.15, 0.1, 0.15, 0.2])
    age = rng.normal(np.array([55, 35, 60, 50, 70, 55])[hospital], 12).clip(18, 99).round()
    pressure = rng.normal(100 + age / 2, 14).round()
    lactate = rng.lognormal(0.4, 0.45, count).round(2)
    ward = rng.choice(["surgery", "medicine", "cardiology", "intensive care"], count)
    smoker = rng.random(count) < 0.25
    risk = (age - 55) / 14 + 1.5 * (lactate - 1.6) + 1.2 * smoker + 2 * (ward == "intensive care")
    risk += abs(pressure - 128) / 15 + rng.normal(0, 0.6, count)
    return pandas.DataFrame(
        {
            "patient_id": [f"{number:07}" for number in range(count)],
            "hospital": np.array(HOSPITALS)[hospital],
            "admitted": np.datetime64("2024-01-01") + rng.integers(0, 700, count),
            "age": age.astype(int),
            "blood_pressure": pressure.astype(int),
            "weight": rng.normal(78, 14, count).round(1),
            "lactate": np.where(rng.random(count) < 0.1, np.nan, lactate),
            "ward": ward,
            "smoker": np.where(smoker, "yes", "no"),
            "outcome": np.select([risk > 6.5, risk > 2.5], ["transferred", "readmitted"], "home"),
        }
    )


if __name__ == "__main__":
    with open(sys.argv[1], "x", encoding="utf-8", newline="") as file:  # noqa: PTH123
        patients().to_csv(file, index=False)
