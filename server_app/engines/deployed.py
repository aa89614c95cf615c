"""Real sites on SuperNodes, named as they were registered."""

import logging
import secrets
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from flwr.app import Message, MessageType, RecordDict
from flwr.serverapp import Grid

from fedthorn.attacks.attack import Memory
from fedthorn.attacks.scenarios import measures_success
from fedthorn.client_app.instructions import Instructions
from fedthorn.config.client_lists import names_in
from fedthorn.config.schema import Config, Mark
from fedthorn.errors import RunError
from fedthorn.runs.folder import Record
from fedthorn.server_app.engines.deadline import exchange
from fedthorn.strategies.choices import proximal_mu
from fedthorn.strategies.flower.names import registered_names
from fedthorn.tasks import labels
from fedthorn.tasks.catalog import AT_SITES, is_path, task_of
from fedthorn.tasks.classes import at_sites, numbered
from fedthorn.tasks.data import Data, Split, prepare, prepare_test_set
from fedthorn.tasks.examples import Examples
from fedthorn.tasks.learner import steps_per_epoch

CONNECT_TIMEOUT = 180
MAX_LABEL_LENGTH = 200

log = logging.getLogger("flwr")


def online_sites(grid: Grid) -> dict[str, int]:
    names = registered_names(grid)
    return {names.get(node, str(node)): node for node in grid.get_node_ids()}


class Deployed:
    patience = 3

    def __init__(self, grid: Grid, config: Config, memory: Mapping[str, Any]) -> None:
        self.grid, self.config = grid, config
        self.attack_memory: Memory = {}
        # Sites know config.seed, so they could predict whatever was drawn from it.
        self.seed: int = memory.get("seed") or secrets.randbits(63)
        self.sites: list[str] = list(memory.get("sites", ()))
        self._left_out = set(names_in(config.without))
        self._await_sites(everyone=True)
        # Settings that follow from the sites' data, such as one scale for all their scans.
        self._agreed: dict[str, object] = dict(memory.get("agreed", {}))
        self._written: list[str] = list(memory.get("written", ()))
        self._notes: list[str] = list(memory.get("notes", ()))
        self.data = self._server_data(memory.get("classes"))
        self._told = self._what_sites_need()

    def roll_call(self) -> Mapping[str, int | None]:
        online = self._await_sites(everyone=False)
        self.sites += sorted(online.keys() - set(self.sites))
        return {site: online.get(site) for site in self.sites}

    def order(self, client: str, round_: int) -> Instructions:
        return Instructions(
            config=self._told,
            round=round_,
            classes=self.data.classes,
            shape=self.data.everything.inputs.shape[1:],
            share=self.sites.index(client),
            root_size=len(self.data.rows.root),
            sites_evaluate=not len(self.data.test),
        )

    def exchange(self, messages: Sequence[Message]) -> list[Message]:
        return exchange(self.grid, messages, self.config.round_timeout)

    def typical_steps(self, counts: Sequence[float]) -> int:
        examples = min(int(np.median(counts)), 1_000_000)
        return self.config.local_epochs * steps_per_epoch(examples, self.config.batch_size)

    def round_facts(self, round_: int) -> Record:
        return {}

    def run_facts(self) -> Record:
        return {
            "deployed": True,
            "sites": self.sites,
            "flower_run": str(self.grid.run.run_id),
            "data_notes": [*self.data.notes, *self._notes],
        }

    def memory(self) -> Mapping[str, Any]:
        return {
            "seed": self.seed,
            "sites": self.sites,
            "classes": self.data.classes,
            "written": self._written,
            "agreed": self._agreed,
            "notes": self._notes,
        }

    def _what_sites_need(self) -> Config:
        config, private = self.config, Config.keys_marked(Mark.PRIVATE)
        told = {key: value for key, value in config.to_dict().items() if key not in private}
        if is_path(config.dataset):
            told["dataset"] = task_of(config).site_dataset
        if not proximal_mu(config.strategy):  # the rest of a strategy acts on the server alone
            del told["strategy"]
        if len(self.data.test):  # only a site that evaluates needs to know the trigger
            del told["attack"]
            if not self.data.edge_cases or is_path(config.dataset):  # or it changes their shares
                del told["trigger"]
        return Config.checked(told | dict(self._agreed))

    def _await_sites(self, *, everyone: bool) -> dict[str, int]:
        """Wait a while for all sites or for a quorum, and go on if there is a quorum."""
        config, absent = self.config, len(self._left_out & {*self.sites})
        expected = (len(self.sites) or config.clients) - absent
        wanted = config.clients - absent if everyone else config.quorum * (len(self.sites) - absent)
        deadline = time.monotonic() + min(CONNECT_TIMEOUT, config.round_timeout)
        if len(online := self._online()) < wanted:
            log.info("Waiting for sites: %d of %d are connected.", len(online), config.clients)
        while len(online) < wanted and time.monotonic() < deadline:
            time.sleep(1)
            online = self._online()
        if len(online) < config.quorum * expected:
            raise RunError(
                f"Only {len(online)} of {expected} sites are connected, below the quorum of "
                f"{config.quorum:.0%}. Start them, and continue with --resume."
            )
        return online

    def _online(self) -> dict[str, int]:
        """A site that is left out counts only until it has its place in the list of sites."""
        known = self._left_out & {*self.sites}
        return {site: node for site, node in online_sites(self.grid).items() if site not in known}

    def _server_data(self, known_classes: Sequence[str] | None) -> Data:
        """Its config holds what was agreed, and names the data as the sites know it."""
        if not is_path(self.config.dataset) and self.config.dataset not in AT_SITES:
            return prepare(self.config)
        classes = tuple(known_classes or self._agree())
        config = Config.checked(self.config.to_dict() | self._agreed)
        data = prepare_test_set(config) if is_path(config.dataset) else _no_data(config)
        as_at_sites = config.model_copy(update={"dataset": task_of(config).site_dataset})
        others = self._written[len(data.spellings) :]
        return replace(
            data, config=as_at_sites, classes=classes, spellings=(*data.spellings, *others)
        )

    def _agree(self) -> tuple[str, ...]:
        """Ask the sites about their data, and give the run's classes."""
        config, task = self.config, task_of(self.config)
        names = {node: site for site, node in self._online().items() if site not in self._left_out}
        replies = self.exchange([Message(RecordDict(), node, MessageType.QUERY) for node in names])
        own = task.class_names(config) if is_path(config.dataset) else ()
        classes = agreed_labels(own, claims := list(map(_claimed_labels, replies)))
        self._written = list(labels.as_written(classes, (one for c in claims for one in set(c))))
        if len(classes) < 2:
            raise RunError(f"The sites hold {len(classes)} label(s). Start each with data=PATH.")
        facts = {names.get(r.metadata.src_node_id, "?"): _record(r, "facts") for r in replies}
        self._agreed = dict(task.agreed(config, list(facts.values())))
        self._notes = task.disagreements(Config.checked(config.to_dict() | self._agreed), facts)
        for note in self._notes:
            log.warning("%s", note)
        if measures_success(config):
            self._agreed |= at_sites(config, classes)
        elif config.source_label:  # whose recall is reported
            self._agreed |= numbered({"source-class": config.source_label}, classes)
        return classes


def agreed_labels(own: Sequence[str], claims: Iterable[Iterable[str]]) -> tuple[str, ...]:
    """The server's labels, then the sites' others.

    The limit is on each site's and not on their sum, so that none can push out another's.
    """
    extras = (set(map(labels.tidy, claim)) - set(own) for claim in claims)
    allowed = (extra for extra in extras if len(own) + len(extra) <= labels.MAX_CLASSES)
    return (*own, *labels.in_order(label for extra in allowed for label in extra))


def _record(reply: Message, name: str) -> Mapping[str, object]:
    return {} if reply.has_error() else dict(reply.content.config_records.get(name, {}))


def _claimed_labels(reply: Message) -> list[str]:
    claim = _record(reply, "node").get("labels")
    if not isinstance(claim, list) or len(claim) > labels.MAX_CLASSES:
        return []
    return [label for label in claim if isinstance(label, str) and len(label) <= MAX_LABEL_LENGTH]


def _no_data(config: Config) -> Data:
    shape, nothing = task_of(config).input_shape(config), np.arange(0)
    examples = Examples(np.empty((0, *shape), np.uint8), nothing)
    return Data(config, examples, (), Split(nothing, nothing, nothing))
