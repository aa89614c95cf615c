"""The tables of benchmarks/audit.md: python -m benchmarks.audit --data-dir DIR

That page says what DIR holds. Started again, it keeps the runs and the audits that it finds.
"""

import argparse
import json
from pathlib import Path

from benchmarks.audit import cases, tables
from fedthorn.launch import environment
from fedthorn.runs.files import write_text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", type=Path, default=Path("data"))
    parser.add_argument("--work", type=Path, default=Path("runs/audits"))
    parser.add_argument("--seed", type=int, default=5, help="The audit was tuned on 1 to 4")
    parser.add_argument("--only", nargs="+", choices=cases.DATA, default=list(cases.DATA))
    parser.add_argument("--report", action="store_true", help="Report what is finished")
    options = parser.parse_args()
    environment.keep_local()
    place = options.seed, options.data_dir.resolve(), options.work.resolve()
    place[2].mkdir(parents=True, exist_ok=True)

    def draws() -> list[cases.Draw]:
        each = (cases.draws_of(data, cases.DATA[data].wanted, *place) for data in options.only)
        return [one for own in each for one in own]

    while not options.report:
        audit_all([one for one in draws() if one.works])
        if not cases.train_some(draws()):
            break
    tables.print_tables(draws())


def audit_all(draws: list[cases.Draw]) -> None:
    from benchmarks.audit.measure import measure

    for one in draws:
        for run in ("attacked", "clean"):
            if not one.result_file(run).exists():
                write_text(one.result_file(run), json.dumps(measure(one.folder(run))))
                print(f"Audited {one.name}, {run}", flush=True)


if __name__ == "__main__":
    main()
