"""Everything in benchmarks/thorn.md. Started again, a part keeps its finished runs.

python -m benchmarks.thorn ablation|images|final DATA_DIR RESULTS.jsonl [--earlier]
python -m benchmarks.thorn tables RESULTS.jsonl

With `--earlier`, a checkout of commit 7985c67 adds the runs of its own rule.
"""

import sys
from pathlib import Path

import torch

from benchmarks.thorn import cases, rules
from benchmarks.thorn.results import Results

PARTS = {
    "ablation": (cases.TUNING, rules.ABLATION),
    "images": (cases.IMAGES, rules.ON_IMAGES),
    "final": (cases.FINAL, rules.WHOLE | rules.CURVE),
}


def measure(part: str, data_dir: str, path: str, *flags: str) -> None:
    torch.set_num_threads(1)
    (series, compared), results = PARTS[part], Results(Path(path), Path(data_dir).resolve())
    if "--earlier" in flags:
        compared = {rules.EARLIER: rules.Rule("thorn")}
    for case in results.counted(series):
        for name, rule in compared.items():
            results.of(case, name, rule)


if __name__ == "__main__":
    if sys.argv[1] == "tables":
        from benchmarks.thorn.tables import print_tables

        print_tables(Path(sys.argv[2]))
    else:
        measure(*sys.argv[1:])
