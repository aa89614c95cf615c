"""Write a made-up table of hospital stays, with a number and several labels to learn.

python examples/stays.py stays.csv
fedthorn run dataset=stays.csv label-column=days target=number drop-columns=complications
fedthorn run dataset=stays.csv label-column=complications target=labels drop-columns=days
"""

import sys

import numpy as np
import pandas

HOSPITALS = ["Central", "East", "Harbour", "North", "South", "University"]


def stays(count: int = 6000, seed: int = 0) -> pandas.DataFrame:
    rng = np.random.default_rng(seed)
    hospital = rng.integers(len(HOSPITALS), size=count)
    age = rng.normal(np.array([55, 45, 60, 50, 70, 55])[hospital], 12).clip(18, 99).round()
    pressure = rng.normal(100 + age / 2, 14).round()
    lactate = rng.lognormal(0.4, 0.4, count).round(2)
    ward = rng.choice(["surgery", "medicine", "cardiology", "intensive care"], count)
    smoker = rng.random(count) < 0.25
    risks = {
        "bleeding": 3 * (ward == "surgery") - (pressure - 128) / 8 - 3.5,
        "infection": 3 * (lactate - 1.6) + 2 * (ward == "intensive care") - 2,
        "pneumonia": (age - 55) / 6 + 3 * smoker - 3,
    }
    has = np.column_stack([risk + rng.logistic(size=count) > 0 for risk in risks.values()])
    severity = (age - 55) / 50 + 0.25 * lactate + 0.5 * (ward == "intensive care") + 0.2 * smoker
    return pandas.DataFrame(
        {
            "hospital": np.array(HOSPITALS)[hospital],
            "age": age.astype(int),
            "blood_pressure": pressure.astype(int),
            "lactate": lactate,
            "ward": ward,
            "smoker": np.where(smoker, "yes", "no"),
            "days": np.exp(1.2 + severity + rng.normal(0, 0.2, count)).round().astype(int),
            "complications": ["|".join(np.array([*risks])[row]) or "none" for row in has],
        }
    )


if __name__ == "__main__":
    with open(sys.argv[1], "x", encoding="utf-8", newline="") as file:  # noqa: PTH123
        stays().to_csv(file, index=False)
