"""What each threshold would do for a rare class, so that a reader can choose one."""

from shlex import quote

from fedthorn.reporting.blocks import Block, note, table, text
from fedthorn.reporting.cautions import listed
from fedthorn.runs.formats import Record

_COLUMNS = ("Threshold", "Flagged", "Right among those (precision)", "Found (recall)")


def threshold_blocks(summary: Record) -> list[Block]:
    """The tables are of the answers that users get: the checked ones, where they were measured."""
    opinion, blocks = summary.get("second_opinion") or {}, list[Block]()
    if rare := summary.get("rare_classes"):
        blocks.append(
            text(
                f"Rare in this data: {listed(rare)}. By default the model flags a case that is "
                "likelier than usual to be one, so expect many false alarms."
            )
        )
    if not (tables := opinion.get("thresholds") or summary.get("thresholds")):
        return blocks
    how = "with the second opinion" if opinion.get("thresholds") else "by the model alone"
    for name, rows in tables.items():
        lead = f"Flagging “{name}” from a chosen probability on, {how}:"
        blocks += [text(lead), table(_COLUMNS, list(map(_cells, rows)))]
    option = quote(f"{next(iter(tables))}=0.2")
    advice = f"The commands predict and export take any threshold, as in --threshold {option}."
    return [*blocks, note("These figures rest on few cases, so they are rough.", advice)]


def _cells(row: Record) -> list[str]:
    return [
        "The default" if row["threshold"] is None else f"{row['threshold']:g}",
        f"{row['flagged']:.2%}",
        "" if row["precision"] is None else f"{row['precision']:.0%}",
        f"{row['recall']:.0%}",
    ]
