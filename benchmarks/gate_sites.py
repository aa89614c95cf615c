"""Write real federations with enough sites for the gate, which needs five, to OUT.

python benchmarks/gate_sites.py DATA_DIR OUT

DATA_DIR holds imdb.csv, sentences.csv (Kotzias et al., 2015; columns text, label and site) and
heart.csv (Janosi et al., 1988; with the columns disease and hospital).
"""

import sys
from pathlib import Path

import numpy as np
import pandas


def divided(table: pandas.DataFrame, column: str, parts: int) -> pandas.DataFrame:
    """With each source in `column` dealt out at random to several sites."""
    table = table.sample(frac=1, random_state=0)
    part = (np.arange(len(table)) % parts).astype(str)
    return table.assign(site=table[column] + "-" + part)


def main(data: Path, out: Path) -> None:
    out.mkdir(parents=True, exist_ok=True)
    heart, sentences = (pandas.read_csv(data / f"{name}.csv") for name in ("heart", "sentences"))
    divided(heart, "hospital", 2).drop(columns="hospital").to_csv(out / "heart.csv", index=False)
    divided(sentences, "site", 3).to_csv(out / "sentences.csv", index=False)
    reviews = pandas.read_csv(data / "imdb.csv").sample(9000, random_state=0).assign(site="films")
    for other in ("yelp", "amazon"):
        sites = [divided(reviews, "site", 9), sentences[sentences["site"] == other]]
        pandas.concat(sites).to_csv(out / f"imdb-and-{other}.csv", index=False)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
