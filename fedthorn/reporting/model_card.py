"""An export's README.md, as a Hugging Face model card with the facts of the run's report."""

import re
from collections.abc import Iterator, Mapping, Sequence

from huggingface_hub import EvalResult, ModelCardData

from fedthorn.errors import printable
from fedthorn.reporting.blocks import Block, Section, text
from fedthorn.reporting.conclusion import Conclusion
from fedthorn.reporting.quality import MEASURES
from fedthorn.reporting.run_facts import RunFacts
from fedthorn.reporting.run_sections import conclusion_blocks, run_sections, simulation, title

_TASKS = {
    ("tables", "number"): "tabular-regression",
    ("tables", "class"): "tabular-classification",
    ("tables", "labels"): "tabular-classification",
    ("images", "class"): "image-classification",
    ("images", "labels"): "image-classification",
    ("text", "class"): "text-classification",
    ("text", "labels"): "text-classification",
    ("prompts", "response"): "text-generation",
}
_HUB_NAME = re.compile(r"hf:(\w[\w.-]*/[\w.-]+)(:.*)?")
# What Markdown would read as markup, a link or a formula: anywhere, and at a line's start.
_MARKUP = re.compile(r"[\\`*\[\]<>&|~$@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.|^[#+=-]")
_NUMBERED = re.compile(r"^(\d+)([.)])(?= |$)")


def model_card(
    run: RunFacts,
    *,
    usage: str,
    notes: Sequence[str],
    cautions: Sequence[str],
    files: Mapping[str, str],
    base_model: str,
) -> str:
    """`usage` is Python and `notes` are Markdown, both ours. `files` has the export's checksums."""
    conclusion = Conclusion.of(run)
    opening = [text(f"As of {run.date}."), *conclusion_blocks(conclusion)]
    opening += [Block("warning", caution) for caution in cautions]

    def shown(blocks: Sequence[Block]) -> Iterator[str]:
        return (_markdown(Block(*run.paths.hidden_within(block))) for block in blocks)

    def whole(*sections: Section | None) -> Iterator[str]:
        for section in filter(None, sections):
            yield f"## {section.title}"
            yield from shown([block for block in section.blocks if block.kind != "detail"])

    sections = run_sections(run, conclusion)
    technical = [text(b.text) for section in sections for b in section.blocks if b.kind == "detail"]
    listing = Block("table", rows=list(files.items()), columns=("File", "SHA-256"))
    parts = [
        f"---\n{_metadata(run, files, base_model).to_yaml()}\n---",
        f"# {_escaped(title(run))}",
        f"**{conclusion.headline}**",
        *shown(opening),
        *whole(*sections, simulation(run), Section("details", "Further details", technical)),
        "## How to use it",
        "It does not need fedthorn to run. In this folder:",
        _fenced(usage.strip(), "python"),
        *notes,
        "An approval is signed on the run's report, for the checksum at the top. These files hold "
        "those weights in another form, so their own checksums differ:",
        *shown([listing]),
    ]
    return "\n\n".join(parts) + "\n"


def _metadata(run: RunFacts, files: Mapping[str, str], base_model: str) -> ModelCardData:
    task, audit = _TASKS.get((run.kind, run.target)), run.audit
    dataset = run.settings["dataset"].removeprefix(".../")
    published, base = _HUB_NAME.fullmatch(dataset), _HUB_NAME.fullmatch(f"hf:{base_model}")
    flags = {
        "repaired": "repair" in run.summary,
        "rolled-back": "rollback" in run.summary,
        "unchecked": not run.opinion,
        "simulated-attack": bool(run.attackers),
        f"audit-{audit['verdict']}" if audit else "unaudited": True,
    }
    # The figures of the answers that the export gives, where they were measured on the test set.
    is_program = "model.pt2" in files
    checked = run.opinion if is_program else {}
    figures = {} if checked.get("private") else checked or run.summary
    results = [
        EvalResult(
            task_type=task or "other",
            dataset_type=published[1] if published else "custom",
            dataset_name=printable(dataset),
            metric_type=key,
            metric_name=name + " with the second opinion" * bool(checked),
            metric_value=round(figures[key], 4),
        )
        for key, (name, _, _) in MEASURES.items()
        if figures.get(key) is not None
    ]
    return ModelCardData(
        model_name=printable(title(run)),
        library_name="pytorch" if is_program else "transformers",
        pipeline_tag=task,
        base_model=base[1] if base else None,
        datasets=[published[1]] if published else None,
        tags=["federated-learning", "fedthorn", *(tag for tag, holds in flags.items() if holds)],
        eval_results=results or None,
    )


def _markdown(block: Block) -> str:
    rows = [list(map(_escaped, row)) for row in block.rows]
    match block.kind:
        case "warning":
            return f"> **{_escaped(block.text)}**"
        case "list":
            return "\n".join([_escaped(block.text), "", *(f"- {row[0]}" for row in rows)])
        case "pairs":
            return "\n".join(f"- **{name}:** {value}" for name, value in rows)
        case "table":
            lines = [list(map(_escaped, block.columns)), ["---"] * len(block.columns), *rows]
            return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
        case "steps":
            steps = (
                (_escaped(said), command and _fenced(command, "sh")) for said, command in block.rows
            )
            return "\n\n".join(part for step in steps for part in step if part)
    return _escaped(block.text)


def _escaped(plain: str) -> str:
    line = _MARKUP.sub(r"\\\g<0>", printable(plain, len(plain)).strip())
    return _NUMBERED.sub(r"\1\\\2", line)


def _fenced(code: str, language: str) -> str:
    """A line of code never begins with backticks, so none in it can close the fence."""
    return f"```{language}\n{code}\n```"
