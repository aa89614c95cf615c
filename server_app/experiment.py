"""The loop over rounds. Flower's `start()` cannot resume, so it is written around the strategy."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from flwr.app import ConfigRecord
from flwr.serverapp import Grid

from fedthorn.attacks import make_attack
from fedthorn.attacks.roles import scenario_of
from fedthorn.config import plugins
from fedthorn.config.schema import Config
from fedthorn.detectors.features.sketch import Sketch
from fedthorn.detectors.features.statistics import layer_statistics
from fedthorn.errors import InputError, RunError
from fedthorn.launch.sources import code_digest
from fedthorn.runs.checkpoints import Checkpoint
from fedthorn.runs.folder import Record, RunFolder
from fedthorn.runs.recorder import Recorder
from fedthorn.server_app.engines.clients import Clients
from fedthorn.server_app.site_evaluation import median_figures
from fedthorn.server_app.strategy import ScheduledStrategy
from fedthorn.strategies.core.validation import Intake
from fedthorn.strategies.core.verdicts import Verdict
from fedthorn.strategies.flower.wire import decode, encode
from fedthorn.strategies.stages.cap import Cap
from fedthorn.tasks.catalog import task_of
from fedthorn.tasks.evaluation import UNMEASURED, Evaluator
from fedthorn.tasks.learner import make_learner

MakeClients = Callable[[Config, Mapping[str, Any]], Clients]

log = logging.getLogger("flwr")


def run_experiment(grid: Grid, make_clients: MakeClients, folder: RunFolder) -> None:
    """Take a prepared folder from its last checkpoint to its last round, and record how it ends."""
    with folder.training():
        try:
            _Experiment(grid, make_clients, folder).run()
        except Exception as error:
            ours = isinstance(error, InputError | RunError)
            folder.fail(str(error) if ours else f"{type(error).__name__}: {error}")
            raise


class _Experiment:
    def __init__(self, grid: Grid, make_clients: MakeClients, folder: RunFolder) -> None:
        self.grid, self.folder = grid, folder
        self.config = config = folder.config()
        plugins.look_in(config.plugin_dir)
        self.recorder = Recorder(folder, tensorboard=config.tensorboard)
        checkpoint = self.recorder.checkpoint
        self.clients = make_clients(config, checkpoint.memory if checkpoint else {})
        data = self.clients.data
        self.learner = make_learner(config, data)
        probe = make_attack(config.attack).probe(data.test, scenario_of(config, data))
        self.samples = task_of(config).samples(config, probe.inputs) if probe else []
        self.evaluator = Evaluator(self.learner, data.test, probe, config.source_class)

        self.defended = ScheduledStrategy(config, self.clients, self.learner)
        self.defended.review = self._review
        self.model, self.missed_quorums = self.learner.initial, 0
        if checkpoint:
            self.model = dict(checkpoint.parts["model"])
            self.defended.restore(checkpoint.parts)

    def run(self) -> None:
        self.learner.load(self.model)
        self._note_facts()
        self.recorder.start(self.learner.arrays(whole=True), self.samples)
        for number in range(len(self.recorder.records) + 1, self.config.rounds + 1):
            started = time.perf_counter()
            record = self._train(number)
            figures, notes = self._evaluate(number)
            record |= figures | self.clients.round_facts(number)
            record["notes"] = [*record["notes"], *notes]
            record["seconds"] = round(time.perf_counter() - started, 3)
            self._save(number, record)
        self.recorder.finish()

    def _train(self, number: int) -> Record:
        strategy, arrays = self.defended, encode(self.model)
        messages = list(strategy.configure_train(number, arrays, ConfigRecord(), self.grid))
        sent = time.perf_counter()
        replies = self.clients.exchange(messages)
        timing = {"training_seconds": round(time.perf_counter() - sent, 3)}

        merged, _ = strategy.aggregate_train(number, replies)
        self.model = dict(decode(merged or arrays))
        return strategy.reports.pop().to_dict() | timing

    def _review(self, number: int, intake: Intake) -> str | None:
        if missed := self._missed_quorum(number, intake):
            return missed
        updates = Cap().apply(intake.updates)
        if self.config.save_sketches:
            sketch = Sketch.of(updates.moved())
            sketch.save(self.folder.sketch_file(number), layer_statistics(updates))
        self.defended.counts = updates.counts.tolist()
        return None

    def _missed_quorum(self, number: int, intake: Intake) -> str | None:
        """A handful of replies could all be attackers', so they never move the model."""
        valid, asked = len(intake.updates), len(intake.updates) + len(intake.refused)
        if valid >= self.config.quorum * asked:
            self.missed_quorums = 0
            return None
        self.missed_quorums += 1
        why = f"{valid} valid replies from {asked} clients, "
        why += f"below the quorum of {self.config.quorum:.0%}"
        if self.missed_quorums >= self.clients.patience or number == self.config.rounds:
            raise RunError(
                f"Round {number} had {why}. {_commonest_fault(intake.refused)} "
                "The last good model is kept."
            )
        return f"there were {why}"

    def _evaluate(self, number: int) -> tuple[Record, list[str]]:
        self.learner.load(self.model)
        has_test_set = len(self.evaluator.test) > 0
        if number % self.config.evaluate_every and number < self.config.rounds:
            if has_test_set:
                self.evaluator.check_sound()
            return dict(UNMEASURED), []
        if has_test_set:
            figures, notes = self.evaluator.measure(), list[str]()
        else:
            ask = self.defended.configure_evaluate
            messages = list(ask(number, encode(self.model), ConfigRecord(), self.grid))
            figures, notes = median_figures(self.clients.exchange(messages))
        shown = (f"{name} {value:.3f}" for name, value in figures.items() if value is not None)
        log.info("Round %d of %d: %s", number, self.config.rounds, ", ".join([*shown, *notes]))
        return figures, notes

    def _save(self, number: int, record: Record) -> None:
        parts = {"model": self.model, **self.defended.snapshot()}
        self._note_facts()
        checkpoint = Checkpoint(number, parts, self.clients.memory())
        self.recorder.add(record, checkpoint, self.learner.arrays(whole=True))

    def _note_facts(self) -> None:
        facts = {"classes": self.clients.data.classes, "device": self.learner.device.type}
        self.recorder.facts |= self.clients.run_facts() | facts
        self.recorder.facts["versions"]["code"] = code_digest()


def _commonest_fault(refused: Sequence[Verdict]) -> str:
    reason = Counter(verdict.reason for verdict in refused).most_common(1)[0][0]
    advice = " Training diverged: lower learning-rate." if "NaN" in reason else ""
    return f"The commonest fault: {reason}.{advice}"
