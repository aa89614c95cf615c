"""A run of `fedthorn run`: the one loop, with our clients, our test set and a quorum."""

import logging
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

from flwr.app import ArrayRecord, Message, MetricRecord
from torch.nn import Parameter

from fedthorn.attacks.attack import MEMORY
from fedthorn.attacks.roles import learns_trigger, unarmed
from fedthorn.attacks.samples import trigger_samples
from fedthorn.attacks.scenarios import probe_of
from fedthorn.config import plugins
from fedthorn.config.schema import Config
from fedthorn.detectors.gate.features.sketch import Sketch
from fedthorn.detectors.gate.features.statistics import layer_statistics
from fedthorn.inference.calibrating import add_second_opinion, attempt
from fedthorn.inference.init import check_classes
from fedthorn.inference.saved_model import keep_model
from fedthorn.launch.sources import code_digest
from fedthorn.models.evaluation import UNMEASURED, Evaluator
from fedthorn.runs.checkpoints import Checkpoint
from fedthorn.runs.folder import SAVED_MODEL, RunFolder
from fedthorn.runs.formats import Record
from fedthorn.runs.history import Span
from fedthorn.runs.opinions import has_trusted_reference
from fedthorn.runs.site_figures import SITES
from fedthorn.runs.writer import RunWriter
from fedthorn.server_app.clients import Clients
from fedthorn.server_app.quorum import Quorum
from fedthorn.server_app.site_evaluation import median_figures
from fedthorn.server_app.site_figures import figures_by_site
from fedthorn.server_app.strategy import ScheduledStrategy
from fedthorn.strategies.core.layout import Model
from fedthorn.strategies.core.validation import Intake
from fedthorn.strategies.flower.callbacks import Callback
from fedthorn.strategies.flower.loop import Loop
from fedthorn.strategies.flower.recorder import Recorder
from fedthorn.strategies.flower.wire import decode, encode
from fedthorn.strategies.lora.products import Products
from fedthorn.strategies.stages.cap import Cap
from fedthorn.tasks.catalog import DATASETS, aim_of
from fedthorn.tasks.learners import make_learner
from fedthorn.tasks.reference_examples import trusted_examples

MakeClients = Callable[[Config, Mapping[str, Any]], Clients]

log = logging.getLogger("flwr")


def run_experiment(make_clients: MakeClients, folder: RunFolder) -> None:
    """Take a prepared folder from its last checkpoint to its last round, and record how it ends."""
    with folder.training():
        experiment = _Experiment(make_clients, folder)
        with closing(experiment.recorder):  # a round that fails must not cost the one before it
            experiment.run(encode(experiment.learner.initial), experiment.config.rounds)


class _Recorder(Recorder):
    """Adds what only our own runs have: the clients' memory, and a model that may be frozen.

    A simulation's round is written while the next one's clients train. Sites get a model only once
    it is on disk, since a resumed server could not repeat their round.
    """

    def __init__(self, strategy: ScheduledStrategy, writer: RunWriter) -> None:
        super().__init__(strategy)
        self.writer, self.clients, self.learner = writer, strategy.clients, strategy.learner
        self._last_round, self._thread = strategy.config.rounds, ThreadPoolExecutor(1)
        self._written: Future[None] | None = None

    def write(
        self, record: Record, checkpoint: Checkpoint, model: Model, span: Span | None
    ) -> None:
        if self.writer.facts["deployed"] or checkpoint.round == self._last_round:
            super().write(record, checkpoint, model, span)
        else:
            # The arrays are the learner's own, and it may be loaded again meanwhile.
            model = {k: v if k in self.writer.frozen else v.copy() for k, v in model.items()}
            self._written = self._thread.submit(super().write, record, checkpoint, model, span)

    def await_written(self) -> None:
        """Nothing else may use the writer before this. It raises whatever the writing did."""
        if written := self._written:
            self._written = None
            written.result()

    def close(self) -> None:
        with self._thread:
            self.await_written()

    def checkpoint(self, number: int, parts: dict[str, Model]) -> Checkpoint:
        attack = {MEMORY: self.clients.attack_memory} if self.clients.attack_memory else {}
        return Checkpoint(number, parts | attack, self.clients.memory())

    def whole_model(self, model: Model) -> Model:
        self.learner.load(model)
        return self.learner.views()


class _Experiment(Loop, Callback):
    strategy: ScheduledStrategy
    recorder: _Recorder

    def __init__(self, make_clients: MakeClients, folder: RunFolder) -> None:
        self.folder = folder
        self.config = config = _config_of(folder)
        plugins.look_in(config.plugin_dir)
        self.writer = writer = RunWriter(folder, tensorboard=config.tensorboard)
        self.clients = make_clients(config, writer.checkpoint.memory if writer.checkpoint else {})
        data = self.clients.data
        agreed = data.config
        check_classes(config, data.classes)
        self.learner = make_learner(agreed, data)
        state = self.learner.model.state_dict(keep_vars=True).items()
        if writer.rounds < config.rounds:
            writer.frozen = {
                k for k, v in state if isinstance(v, Parameter) and not v.requires_grad
            }
        if writer.checkpoint:
            self.clients.attack_memory = writer.checkpoint.parts.get(MEMORY, {})
        probe = probe_of(agreed, data, self.clients.attack_memory)
        writer.samples = trigger_samples(agreed, data, probe, self.clients.attack_memory)
        self.evaluator = Evaluator(
            self.learner, data.test, probe, config.source_class, data.odd_test
        )
        self.strategy = ScheduledStrategy(config, self.clients, self.learner)
        self.recorder = _Recorder(self.strategy, writer)
        self.strategy.use_callbacks(self.recorder, self)
        if writer.checkpoint:
            self.strategy.restore({k: v for k, v in writer.checkpoint.parts.items() if k != MEMORY})
        self.quorum = Quorum(config, self.clients.patience)
        writer.facts |= {"classes": data.classes, "device": self.learner.device.type}
        writer.facts["test_examples"] = len(data.test)
        writer.facts["target"] = self.learner.target.name
        if rare := self.learner.target.rare():
            writer.facts["rare_classes"] = [data.classes[at] for at in rare]
        writer.facts[SAVED_MODEL] = keep_model(folder, data, self.learner)
        writer.facts["versions"]["code"] = code_digest()
        names = data.spellings or data.classes
        if probe is not None and (explained := aim_of(agreed).explained(names)):
            writer.facts["backdoor"] = explained
        if learns_trigger(config):
            writer.facts["learned_trigger"] = True
        if self.clients.run_facts().get("attackers"):
            writer.facts["unarmed_attackers"] = [data.ids[c] for c in unarmed(config, data)]
        writer.facts |= self.clients.run_facts()

    def configure(self, number: int, arrays: ArrayRecord) -> Iterable[Message]:
        return self.strategy.train_messages(number, arrays)

    def exchange(self, messages: Iterable[Message]) -> list[Message]:
        replies = self.clients.exchange(list(messages))
        self.recorder.await_written()
        return replies

    def measure(self, number: int, arrays: ArrayRecord, metrics: MetricRecord | None) -> Record:
        del self.strategy.reports[:-1]  # the records have them
        figures = UNMEASURED | self._evaluate(number, arrays) | self.clients.round_facts(number)
        self.writer.facts |= self.clients.run_facts()
        if number == self.config.rounds:
            self.writer.frozen = ()  # a finished model is one file
        return figures

    def conclude(self) -> None:
        self.writer.facts |= self._thresholds()
        if self.config.second_opinion != "off":
            self.writer.facts |= attempt(self._add_second_opinion)
        sites = figures_by_site(self.strategy)
        self.writer.facts |= self.clients.run_facts() | {SITES: sites}

    def _thresholds(self) -> Record:
        """Of the last model, which the recorder has left in the learner."""
        learner, test = self.learner, self.evaluator.test
        names = self.clients.data.classes
        tables = learner.target.threshold_tables(partial(learner.logits, test), test.labels, names)
        return {"thresholds": tables} if tables else {}

    def _add_second_opinion(self) -> Record:
        """The recorder has left the last model in the learner."""
        data, is_trusted = (
            self.clients.data,
            has_trusted_reference(self.writer.facts, self.config.to_dict()),
        )
        given = trusted_examples(self.config, data, is_trusted=is_trusted)
        test, probe = self.evaluator.test, self.evaluator.probe
        return add_second_opinion(
            self.folder, data.config, self.learner, given, test=test, probe=probe
        )

    def _evaluate(self, number: int, arrays: ArrayRecord) -> Record:
        self.learner.load(decode(arrays))
        has_test_set = len(self.evaluator.test) > 0
        if number % self.config.evaluate_every and number < self.config.rounds:
            if has_test_set:
                self.evaluator.check_sound()
            return {}
        if learns_trigger(self.config):
            data, memory = self.clients.data, self.clients.attack_memory
            probe = probe_of(self.config, data, memory)
            self.evaluator = replace(self.evaluator, probe=probe)
            self.writer.samples = trigger_samples(self.config, data, probe, memory)
        if has_test_set:
            figures = self.evaluator.measure()
        else:
            messages = self.strategy.evaluate_messages(arrays)
            figures = median_figures(self.exchange(messages), len(self.clients.data.classes))
        shown = [f"{name} {v:.3f}" for name, v in figures.items() if isinstance(v, float)]
        shown += figures.get("notes", ())
        log.info("Round %d of %d: %s", number, self.config.rounds, ", ".join(shown))
        return figures

    def on_replies(self, number: int, intake: Intake, products: Products) -> str | None:
        if missed := self.quorum.why_missed(number, intake):
            return missed
        updates = Cap().apply(products.updates)
        if self.config.save_sketches:
            sketch = Sketch.of(updates.moved(), self.strategy.known.probe)
            sketch.save(self.folder.sketch_file(number), layer_statistics(updates))
        self.strategy.counts = updates.counts.tolist()
        return None


def _config_of(folder: RunFolder) -> Config:
    """A resumed run keeps the schema that it derived, whatever this release would derive."""
    config, summary = folder.config(), folder.summary()
    if not summary["rounds"] or (summary.get("deployed") and config.dataset not in DATASETS):
        return config  # what sites agreed on is in the checkpoint
    agreed = summary.get(SAVED_MODEL, {}).get("agreed", {})
    kept = {key: agreed[key] for key in ("table-schema", "array-schema") if agreed.get(key)}
    return Config.checked(config.to_dict() | kept)
