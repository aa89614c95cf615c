"""The times in docs/language-models.md: python -m benchmarks.speed.adapters IMDB.csv [CASE...]

All are CPU seconds on one core, of whole commands with empty caches of tokens.
"""

import os
import resource
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas

from benchmarks.speed.measuring import megabytes, print_table, reset_peak
from fedthorn import aggregate

ROOT = Path(__file__).parents[2]
BERT, GPT = "google/bert_uncased_L-2_H-128_A-2", "distilbert/distilgpt2"
CLIENTS = 5
# The kind, the model, rows, rounds, the batch size and max-tokens.
RUNS = {
    "classify-small": ("classify", BERT, 1000, 2, 16, 64),
    "classify-large": ("classify", BERT, 10_000, 2, 16, 64),
    "answer-small": ("answer", GPT, 100, 1, 8, 16),
    "answer-large": ("answer", GPT, 1000, 1, 8, 16),
}


def cpu_seconds(command: list[object], folder: str) -> float:
    models = os.environ.get("HF_HOME", Path.home() / ".cache/huggingface")
    variables = {**os.environ, "HF_HOME": str(models), "XDG_CACHE_HOME": folder}
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    arguments = [sys.executable, *map(str, command)]
    subprocess.run(arguments, cwd=folder, env=variables, check=True, stdout=subprocess.DEVNULL)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def whole_run(case: str, reviews: Path) -> list[str]:
    kind, model, rows, rounds, batch, tokens = RUNS[case]
    with TemporaryDirectory() as folder:
        settings = [f"clients={CLIENTS}", f"rounds={rounds}", f"batch-size={batch}", "lora=8"]
        settings += [f"model=hf:{model}", f"max-tokens={tokens}", "dataset=table.csv"]
        if kind == "answer":
            cpu_seconds([ROOT / "examples/make_questions.py"], folder)
            settings += ["prompt-column=question", "response-column=answer"]
        table = pandas.read_csv(reviews if kind == "classify" else Path(folder, "questions.csv"))
        table.sample(rows, random_state=0).to_csv(Path(folder, "table.csv"), index=False)
        script = Path(__file__).with_name("plain_adapters.py")
        plain = cpu_seconds(
            [script, kind, model, "table.csv", CLIENTS, rounds, batch, tokens, "plain"], folder
        )
        ours = cpu_seconds(["-m", "fedthorn", "run", *settings, "--out", "run"], folder)
    return [case, f"{plain:.1f}", f"{ours:.1f}", f"{ours / plain:.2f}"]


def large_round(clients: int = 10, rank: int = 32, side: int = 4096) -> None:
    """Made-up replies of the shape that FlowerTune gives a 7B model: two adapters in 32 blocks."""
    rng = np.random.default_rng(0)
    base = {
        f"layers.{block}.{layer}.lora_{factor}.weight": rng.standard_normal(shape, np.float32) / 64
        for block in range(32)
        for layer in ("q_proj", "v_proj")
        for factor, shape in {"A": (rank, side), "B": (side, rank)}.items()
    }
    models = [
        {n: a + (rng.random(a.shape, np.float32) - 0.3) / 500 for n, a in base.items()}
        for _ in range(clients)
    ]
    before, started = reset_peak(), time.process_time()
    aggregate("thorn", base, models)
    figures = time.process_time() - started, megabytes("VmHWM") - before
    sent = clients * sum(array.nbytes for array in base.values()) / 1e6
    print_table(["Replies, MB", "Seconds", "Extra MB"], [[f"{n:.0f}" for n in (sent, *figures)]])


if __name__ == "__main__":
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    cases = sys.argv[2:] or [*RUNS, "7b"]
    if rows := [whole_run(case, Path(sys.argv[1])) for case in cases if case != "7b"]:
        print_table(["Case", "Plain loop", "fedthorn run", "Ratio"], rows)
    if "7b" in cases:
        large_round()
