"""What the sites of real federations gain, and whether their baseline is a fair one."""

from collections import Counter, defaultdict
from pathlib import Path
from statistics import median

import numpy as np
from sklearn.linear_model import LogisticRegression, Ridge

from benchmarks.speed.measuring import print_table
from fedthorn.cli.compare import compare_all
from fedthorn.reporting.comparison import stored_runs
from fedthorn.runs.folder import RunFolder
from fedthorn.tasks.federated_data import prepare
from fedthorn.tasks.site_rows import all_own_rows, own_test_rows

# Each file's settings, and a linear model of scikit-learn's whose score is the compared figure.
FEDERATIONS = {
    "heart": (
        ["label-column=disease", "partition=column(name=hospital)", "seed=10,11,12,13,14"],
        LogisticRegression(max_iter=1000),
    ),
    "parkinsons": (
        [
            *("label-column=total_UPDRS", "target=number", "drop-columns=motor_UPDRS"),
            *("partition=column(name=subject#)", "group-column=none", "seed=10"),
        ],
        Ridge(),
    ),
}
VERDICTS = ("gains", "as-well-alone", "better-alone", "unclear")
MOST_NAMED = 6


def beside_training_alone(data: Path, cases: tuple[str, ...]) -> None:
    for name in (name for name in FEDERATIONS if name.startswith(cases)):
        settings, linear = FEDERATIONS[name]
        given = [f"dataset={data / name}.csv", *settings, "site-baselines=true"]
        compare_all([*given, "second-opinion=off"], out := Path(f"sites-{name}").resolve())
        found = defaultdict(list)
        for run in stored_runs(out):
            for site, *figures in _by_site(run, linear):
                found[site if run.config().clients <= MOST_NAMED else "all"].append(figures)
        rows = [
            [site, *(f"{median(column):.2f}" for column in columns), *map(counts.get, VERDICTS)]
            for site, runs in found.items()
            for *columns, verdicts in [zip(*runs, strict=True)]
            for counts in [dict.fromkeys(VERDICTS, 0) | Counter(verdicts)]
        ]
        header = [name, "rows", "federated", "alone", "linear alone", "margin", *VERDICTS]
        print_table(header, ([*map(str, row)] for row in rows))


def _by_site(run: RunFolder, linear: LogisticRegression | Ridge) -> list[tuple]:
    data, rows = prepare(run.config()), []
    for site, entry in run.summary()["sites"].items():
        if gain := entry.get("gain"):
            client, figure = data.names.index(site), entry["figure"]
            own = data.everything.take(all_own_rows(data, client))
            test = data.test.take(own_test_rows(data, client))
            linear.fit(np.nan_to_num(own.inputs), own.labels)
            score = linear.score(np.nan_to_num(test.inputs), test.labels)
            figures = entry[figure], entry["alone"][figure], score, np.ptp(gain["interval"]) / 2
            rows.append((site, entry["examples"], *figures, gain["verdict"]))
    return rows
