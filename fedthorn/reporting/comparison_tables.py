"""A comparison's tables for other programs: ranking.csv and results.tex."""

import logging
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from fedthorn.errors import printable
from fedthorn.reporting.comparison import Comparison, csv_text
from fedthorn.reporting.ranking import Ranking, figure
from fedthorn.runs.files import write_text

RANKING, LATEX = "ranking.csv", "results.tex"
ATTACKS_PER_TABLE = 5

_SPECIAL = str.maketrans(
    {char: f"\\{char}" for char in "&%$#_{}"}
    | {char: f"{{{char}}}" for char in "[]*`"}  # which \\ would take as its option, or ligatures
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        '"': r"\texttt{\char34}",
        "†": r"\dag{}",
        "±": r"$\pm$",
        "≥": r"$\geq$",
    }
)

log = logging.getLogger("flwr")


def write_tables(comparison: Comparison, ranking: Ranking) -> None:
    _write_ours(comparison.path / RANKING, _ranking_csv(ranking))
    _write_ours(comparison.path / LATEX, _latex(comparison, ranking))


def as_latex(text: str) -> str:
    return re.sub("-(?=-)", "-{}", printable(text, len(text)).translate(_SPECIAL))


def _write_ours(path: Path, text: str) -> None:
    """The user may have a file of that name. Ours is known by its first line."""
    first = text.splitlines()[0].encode()
    if path.exists() and not (path.is_file() and path.read_bytes().startswith(first)):
        log.warning("%s is not fedthorn's own, so it is left as it is. Move it to get ours.", path)
    else:
        write_text(path, text)


def _ranking_csv(ranking: Ranking) -> str:
    header = ["rank", "defense", "worst_harm", "worst_case", "worst_attack_success"]
    header += ["worst_attacked_loss", "worst_seed_harm", "honest_loss"]
    rows = (
        [
            *(ranking.rank(row), row.defense, row.harm, ranking.worst_case(row)),
            *(row.worst_success, row.worst_loss, row.worst_seed, row.honest_loss),
        ]
        for row in (ranking.rows if ranking.columns else ())
    )
    return csv_text(header, rows)


def _latex(comparison: Comparison, ranking: Ranking) -> str:
    tables = ["% Written by fedthorn, anew with each report. Delete this line to keep your edits."]
    if ranking.columns:
        tables.append(_tabular("rlrlrr", ranking.headings, map(ranking.shown, ranking.rows)))
        tables.append(rf"\noindent {as_latex(' '.join(ranking.notes()))}")
    for start in range(0, len(ranking.columns), ATTACKS_PER_TABLE):
        part = slice(start, start + ATTACKS_PER_TABLE)
        labels = [column.label for column in ranking.columns[part]]
        harms = (
            [ranking.name(row), *(figure(cell.harm if cell else None) for cell in row.cells[part])]
            for row in ranking.rows
        )
        tables.append(_tabular("l" + "r" * len(labels), ["harm by", *labels], harms))
    keys, columns = comparison.keys, comparison.columns
    rows = (
        [*(str(group.settings[key]) for key in keys), *map(group.shown, columns)]
        for group in comparison.groups
    )
    tables.append(_tabular("l" * len(keys) + "r" * len(columns), [*keys, *columns.values()], rows))
    return "\n\n".join(tables) + "\n"


def _tabular(alignment: str, headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """It needs no package."""
    head, *body = (" & ".join(map(as_latex, row)) + r" \\" for row in (headings, *rows))
    lines = [r"\hline", head, r"\hline", *body, r"\hline"]
    return "\n".join([rf"\noindent\begin{{tabular}}{{{alignment}}}", *lines, r"\end{tabular}"])
