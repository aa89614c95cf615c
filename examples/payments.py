"""Write a made-up table of card payments at five banks, of which one in 200 is a fraud.

python examples/payments.py payments.csv
fedthorn run dataset=payments.csv label-column=outcome 'partition=column(name=bank)'
"""

import sys

import numpy as np
import pandas

BANKS = ["City", "Coast", "Farmers", "Savings", "Union"]
CHANNELS = ["shop", "online", "cash machine"]


def payments(count: int = 40_000, seed: int = 0) -> pandas.DataFrame:
    """Farmers has never recorded a fraud. A thief either tries a card out, or empties it abroad."""
    rng = np.random.default_rng(seed)
    bank = rng.choice(len(BANKS), count, p=[0.3, 0.2, 0.1, 0.15, 0.25])
    is_fraud = rng.random(count) < np.array([0.007, 0.006, 0, 0.002, 0.006])[bank]
    tries = is_fraud & (rng.random(count) < 0.4)
    empties = is_fraud & ~tries
    channel = np.where(tries, 1, rng.choice(len(CHANNELS), count, p=[0.6, 0.3, 0.1]))
    return pandas.DataFrame(
        {
            "bank": np.array(BANKS)[bank],
            "amount": rng.lognormal(3.4 + 1.8 * empties - 2.2 * tries, 0.9).round(2),
            "hour": (rng.normal(14 + 9 * empties, 4) % 24).astype(int),
            "channel": np.array(CHANNELS)[channel],
            "abroad": np.where(rng.random(count) < 0.06 + 0.6 * empties, "yes", "no"),
            "payments_today": 1 + rng.poisson(1.2 + 3 * tries + 1.5 * empties),
            "card_age_months": rng.integers(0, 60, count),
            "holder_age": rng.normal(45, 14, count).clip(18, 95).astype(int),
            "outcome": np.where(is_fraud, "fraud", "genuine"),
        }
    )


if __name__ == "__main__":
    with open(sys.argv[1], "x", encoding="utf-8", newline="") as file:  # noqa: PTH123
        payments().to_csv(file, index=False)
