"""The table in docs/defenses.md: each defense against an attack of the kind that its paper claims.

python -m benchmarks.claims runs/claims

Started again, it keeps finished runs.
"""

import sys
from pathlib import Path

from benchmarks.speed.measuring import print_table
from fedthorn.cli.compare import run_plan
from fedthorn.launch.plan import make_plan
from fedthorn.runs.folder import RunFolder

SETTING = {"rounds": 15, "source-class": "all", "seed": 4, "history-mb": 0}
# `median` alone shows what the stages add to it.
CLAIMS = {
    "none": [],
    "gaussian": ["bulyan", "geometric-median", "signguard", "lasa"],
    "ipm(epsilon=4)": [
        *("centered-clipping", "median", "bucketing+median", "nnm+median", "arc+nnm+median")
    ],
    "fang": ["dnc", "fldetector"],
    "spa": ["weak-dp"],
    "cba": ["deepsight", "flare", "masa", "indicator", "mars", "scope"],
}


def cells(folder: RunFolder) -> list[str]:
    summary, records = folder.summary(), folder.records()
    if summary["status"] != "completed":
        return [f"failed in round {len(records) + 1}", "", "", ""]
    last, peak = summary["attack_success_last5"], summary["attack_success_peak"]
    turns = [(c["client"] in r["attackers"], c["status"]) for r in records for c in r["clients"]]
    names_anyone = any(status != "aggregated" for _, status in turns)

    def rejected(attacking: bool) -> str:
        own = [status == "rejected" for attacks, status in turns if attacks == attacking]
        return f"{sum(own) / len(own):.0%}" if names_anyone and own else "-"

    success = "-" if last is None else f"{last:.3f} ({peak:.3f})"
    return [f"{summary['accuracy_last5']:.3f}", success, rejected(True), rejected(False)]


def main(out: Path) -> None:
    pairs = [(attack, name) for attack, names in CLAIMS.items() for name in ("fedavg", *names)]
    settings = [SETTING | {"attack": attack, "defense": name} for attack, name in pairs]
    plan = make_plan(settings, out, with_controls=False)
    run_plan(plan, out, "claims")
    print_table(
        ["Attack", "Defense", "Accuracy", "Success (peak)", "Attackers out", "Honest out"],
        (
            [f"`{attack}`", f"`{name}`", *cells(RunFolder(out / run.name))]
            for (attack, name), run in zip(pairs, plan.runs, strict=True)
        ),
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
