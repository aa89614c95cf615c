"""The parts of a text that is shown both as HTML and as Markdown. They hold plain text only."""

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple


class Block(NamedTuple):
    kind: Literal["text", "warning", "note", "detail", "list", "table", "pairs", "steps"]
    text: str = ""
    rows: Sequence[Sequence[str]] = ()
    columns: Sequence[str] = ()


class Section(NamedTuple):
    id: str
    title: str
    blocks: Sequence[Block]


def text(*sentences: str | None) -> Block:
    return Block("text", " ".join(filter(None, sentences)))


def note(*sentences: str | None) -> Block:
    return Block("note", " ".join(filter(None, sentences)))


def details(sentences: Iterable[str | None]) -> list[Block]:
    """For technical readers, so they are shown apart from their section."""
    return [Block("detail", sentence) for sentence in sentences if sentence]


def warnings(sentences: Iterable[str | None]) -> list[Block]:
    return [Block("warning", sentence) for sentence in sentences if sentence]


def table(columns: Sequence[str], rows: Sequence[Sequence[str]]) -> Block:
    """A cell may have several lines."""
    return Block("table", rows=rows, columns=columns)


def section(id_: str, title: str, blocks: Iterable[Block]) -> Section:
    """Without the blocks that have nothing to say."""
    return Section(id_, title, [block for block in blocks if block.text or block.rows])
