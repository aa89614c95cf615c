"""Real sites on SuperNodes, named as they were registered."""

import logging
import math
import secrets
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from flwr.app import Message, MessageType, RecordDict
from flwr.serverapp import Grid

from fedthorn.attacks.scenarios import measures_success
from fedthorn.attacks.trigger import Memory
from fedthorn.client_app.instructions import (
    BASELINE,
    OWN_FIGURES,
    RAN_BUNDLE,
    REFUSED,
    SHARES,
    Instructions,
    allowed_seconds,
    question,
)
from fedthorn.config.client_lists import names_in, sizes_in
from fedthorn.config.schema import Config, Mark
from fedthorn.data.examples import Examples
from fedthorn.data.splitting import Split
from fedthorn.data.targets import labels
from fedthorn.data.targets.balance import agreed_shares
from fedthorn.data.targets.classes import at_sites, numbered
from fedthorn.deploy.federation import Federation
from fedthorn.errors import InputError, RunError, printable
from fedthorn.models.training import steps_per_epoch
from fedthorn.runs.formats import Record
from fedthorn.runs.site_figures import SITES
from fedthorn.server_app.engines.deployed.sender import Sender
from fedthorn.server_app.engines.deployed.waiting import Needs, WaitPolicy
from fedthorn.server_app.site_evaluation import MIN_REPORTS
from fedthorn.strategies.chains import make_defense
from fedthorn.strategies.choices import proximal_mu
from fedthorn.strategies.flower.names import registered_names
from fedthorn.tasks.catalog import AT_SITES, is_path, task_of
from fedthorn.tasks.federated_data import Data, prepare, prepare_test_set
from fedthorn.tasks.task import Task

CONNECT_TIMEOUT = 180
MAX_LABEL_LENGTH = 200

log = logging.getLogger("flwr")


def online_sites(grid: Grid) -> dict[str, int]:
    # Flower names only connected nodes, and one may come or go between two of these calls.
    names, nodes = registered_names(grid), list(grid.get_node_ids())
    if not names.keys() >= set(nodes):
        names |= registered_names(grid)
    return {names.get(node, str(node)): node for node in nodes}


class Deployed:
    """`show` is told which sites the server waits for, whenever that changes."""

    patience = 3

    def __init__(
        self,
        grid: Grid,
        config: Config,
        memory: Mapping[str, Any],
        show: Callable[[list[str]], object] = lambda _: None,
    ) -> None:
        self.grid, self.config, self._show = grid, config, show
        self._federation = Federation.hosting_this_run()
        self._members: set[str] | None = None
        self._revoked: set[str] = set()
        self._names: dict[int, str] = {}
        self._to_outvote, self._last_online = make_defense(config.defense).min_replies, 0
        trusted = {*names_in(config.vouch), *sizes_in(config.sizes)}
        self._waiting = WaitPolicy(
            Sender(grid, config.round_timeout), trusted, memory.get("pace"), show
        )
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
        self._site_notes: dict[str, str] = {}
        self.data = self._server_data(memory.get("classes"))
        # Decided once: rows that the model has trained on cannot be held out later.
        is_wanted = memory.get("hold_out", False) if memory else config.site_baselines
        self._hold_out: bool = is_wanted or not len(self.data.test)
        self._site_config = self._make_site_config()
        if not memory and config.dataset in AT_SITES and task_of(config).target.lacks_shares:
            self._agreed |= self._ask_for_shares()
            self.data = self._server_data(self.data.classes)
            self._site_config = self._make_site_config()

    def list_nodes(self) -> Mapping[str, int | None]:
        online = self._await_sites(everyone=False)
        absent = self._left_out & (self._members or set())
        self.sites += sorted({*online, *absent} - set(self.sites))
        return {site: online.get(site) for site in self._not_revoked()}

    def instructions(self, client: str, round_: int) -> Instructions:
        return Instructions(
            config=self._site_config,
            round=round_,
            classes=self.data.classes,
            shape=self.data.everything.inputs.shape[1:],
            share=self.sites.index(client),
            root_size=len(self.data.rows.root),
            sites_evaluate=self._hold_out,
        )

    def exchange(self, messages: Sequence[Message]) -> list[Message]:
        return list(self._exchange(messages).values())

    def typical_steps(self, counts: Sequence[float]) -> int:
        examples = min(int(np.median(counts)), 1_000_000)
        return self.config.local_epochs * steps_per_epoch(examples, self.config.batch_size)

    def round_facts(self, round_: int) -> Record:
        return {}

    def run_facts(self) -> Record:
        gone = [f"{site} was revoked." for site in self.sites if site in self._revoked]
        return {
            "deployed": True,
            SITES: {site: {} for site in self.sites},
            "sites_hold_out": self._hold_out,
            "flower_run": str(self.grid.run.run_id),
            "data_notes": [*self.data.notes, *self._notes, *self._site_notes.values(), *gone],
        }

    def memory(self) -> Mapping[str, Any]:
        return {
            "seed": self.seed,
            "sites": self.sites,
            "hold_out": self._hold_out,
            "classes": self.data.classes,
            "written": self._written,
            "agreed": self._agreed,
            "notes": self._notes,
            "pace": self._waiting.memory(),
        }

    def _exchange(self, messages: Sequence[Message]) -> dict[str, Message]:
        by_site = {self._names[message.metadata.dst_node_id]: message for message in messages}
        if not messages:
            return {}
        kind = messages[0].metadata.message_type
        self._waiting.sender.timeout = allowed_seconds(self.config, kind)
        replies = self._waiting.exchange(by_site, self._needs(kind, len(messages)))
        for site, reply in sorted(replies.items()):
            if site not in self._site_notes and (note := _note_on_code(site, reply)):
                self._site_notes[site] = note
                log.warning("%s", note)
        return replies

    def _needs(self, kind: str, asked: int) -> Needs:
        if kind in (MessageType.QUERY, SHARES):  # asked only once, so a late answer is lost
            return Needs(asked, asked)
        if kind == MessageType.EVALUATE:
            return Needs(0, min(MIN_REPORTS, asked))
        if kind in (OWN_FIGURES, BASELINE):  # quick refusals must not set the pace
            return Needs(half := math.ceil(asked / 2), half)
        sites = self._not_revoked()
        sampled = min(self.config.sampled_of(len(sites)), len({*sites} - self._left_out))
        quorum = min(math.ceil(self.config.quorum * sampled), asked)
        return Needs(quorum, min(max(quorum, self._to_outvote), asked))

    def _not_revoked(self) -> list[str]:
        return [site for site in self.sites if site not in self._revoked]

    def _make_site_config(self) -> Config:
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
        config, awaited = self.config, None
        deadline = time.monotonic() + min(CONNECT_TIMEOUT, config.round_timeout)
        while True:
            online = self._online()
            expected = self._count_expected(len(self.sites) or config.clients)
            # Rounds without enough sites to outvote an attacker are wasted, and restarts are quick.
            enough = max(
                config.quorum * expected, min(self._to_outvote, self._last_online, expected)
            )
            wanted = self._count_expected(config.clients) if everyone else enough
            if len(online) >= wanted or time.monotonic() >= deadline:
                break
            missing = sorted(
                (self._members or {*self.sites}) - self._not_expected() - online.keys()
            )
            if missing != awaited:
                log.info("Waiting for sites: %d of %d are connected.", len(online), expected)
                self._show(awaited := missing)
            time.sleep(1)
        self._last_online = len(online)
        if awaited:
            self._show([])
        if not online and not expected:
            raise RunError("Every site of this run has been revoked or left out.")
        if len(online) < config.quorum * expected:
            raise RunError(
                f"Only {len(online)} of {expected} sites are connected, below the quorum of "
                f"{config.quorum:.0%}. Start them, and continue with --resume."
            )
        return online

    def _count_expected(self, sites: int) -> int:
        """How many of so many sites can still come."""
        count = max(0, sites - len(self._not_expected()))
        return (
            count
            if self._members is None
            else min(count, len(self._members - self._not_expected()))
        )

    def _not_expected(self) -> set[str]:
        """Without the federation's own list, a site that is left out must first take its place."""
        known = {*self.sites}
        return (self._left_out & (known | (self._members or set()))) | (self._revoked & known)

    def _online(self) -> dict[str, int]:
        if self._federation:
            with suppress(InputError):  # the server says so, and keeps the list that it had
                registry = self._federation.registry()
                self._members = set(registry.active)
                self._revoked = registry.sites.keys() - self._members
        online, barred = online_sites(self.grid), self._not_expected() | self._revoked
        self._names |= {node: site for site, node in online.items()}
        return {site: node for site, node in online.items() if site not in barred}

    def _server_data(self, known_classes: Sequence[str] | None) -> Data:
        """Its config holds what was agreed, and names the data as the sites know it."""
        if not is_path(self.config.dataset) and self.config.dataset not in AT_SITES:
            return prepare(self.config)
        classes = tuple(known_classes or self._agree())
        config = Config.checked(self.config.to_dict() | self._agreed)
        data = prepare_test_set(config) if is_path(config.dataset) else _no_data(config)
        as_at_sites = config.model_copy(update={"dataset": task_of(config).site_dataset})
        others = self._written[len(data.spellings) :]
        if is_path(config.dataset):  # the sites' other names follow the server's own
            own, places = data.everything, np.arange(len(data.classes))
            values, _ = task_of(config).target.renumbered(own.labels, places, len(classes))
            data = replace(data, everything=Examples(own.inputs, values))
        return replace(
            data, config=as_at_sites, classes=classes, spellings=(*data.spellings, *others)
        )

    def _agree(self) -> tuple[str, ...]:
        """Ask the sites about their data, and give the run's classes."""
        config, task = self.config, task_of(self.config)
        replies = self._ask_all(question(config), MessageType.QUERY)
        own = task.reader.class_names() if is_path(config.dataset) else ()
        claims = {site: _claimed_labels(reply) for site, reply in replies.items()}
        classes, unclear, notes, of_labels = task.target.agree(config, own, claims)
        written = (label for claim in claims.values() for label in set(claim))
        self._written = list(labels.as_written(classes, written))
        faults = [
            f"Site {site} cannot describe its data: {printable(reply.error.reason, 400)}."
            for site, reply in sorted(replies.items())
            if reply.has_error()
        ]
        advice = " ".join(faults[:5]) or "Start each with data=PATH."
        task.target.check_names(
            classes, RunError(f"The sites hold {len(classes)} label(s). {advice}")
        )
        facts = {site: _record(reply, "facts") for site, reply in replies.items()}
        self._agreed = {**task.sites.agree(list(facts.values())), **of_labels}
        if own and task.target.lacks_shares:
            self._agreed |= _own_shares(task, claims.values())
        agreed = Config.checked(config.to_dict() | self._agreed)
        self._notes = type(task)(agreed).sites.disagreements(facts)
        self._notes += [*faults, *notes, *unclear.values()]
        for note in self._notes:
            log.warning("%s", note)
        if measures_success(config):
            self._agreed |= at_sites(config, classes)
        elif config.source_label:  # whose recall is reported
            self._agreed |= numbered({"source-class": config.source_label}, classes)
        return classes

    def _ask_for_shares(self) -> dict[str, object]:
        """The sites then evaluate too, and those figures show their classes' shares in full."""
        classes, shape = self.data.classes, self.data.everything.inputs.shape[1:]
        order = Instructions(config=self._site_config, round=0, classes=classes, shape=shape)
        replies = self._ask_all(RecordDict({"config": order.record()}), SHARES)
        claims = [_record(reply, "node").get("shares") for reply in replies.values()]
        return task_of(self.config).target.settings_for_shares(agreed_shares(claims, len(classes)))

    def _ask_all(self, content: RecordDict, kind: str) -> dict[str, Message]:
        nodes = [node for site, node in self._online().items() if site not in self._left_out]
        return self._exchange([Message(content, node, kind) for node in nodes])


def _own_shares(task: Task, claims: Iterable[Sequence[str]]) -> dict[str, object]:
    """A class that sites hold can be learned, however few rows the server's test set has of it."""
    raw, named = task.reader.load(), [labels.tidy(label) for claim in claims for label in claim]
    counts = np.array(task.target.counts(raw.labels, len(raw.classes)))
    is_held = np.isin(np.arange(len(counts)), [*labels.among(named, raw.classes).values()])
    return task.target.settings_for_shares(counts * is_held / len(raw.labels))


def _note_on_code(site: str, reply: Message) -> str | None:
    if reply.has_error():
        reason = printable(reply.error.reason, 400)
        return f"Site {site} refused a request: {reason}." if reply.error.code == REFUSED else None
    if RAN_BUNDLE in reply.content:
        return (
            f"Site {site} runs the code that this server sends, and not its own: it has "
            "server-app=true, an earlier release of fedthorn, or none."
        )
    return None


def _record(reply: Message, name: str) -> Mapping[str, object]:
    return {} if reply.has_error() else dict(reply.content.config_records.get(name, {}))


def _claimed_labels(reply: Message) -> list[str]:
    claim = _record(reply, "node").get("labels")
    if not isinstance(claim, list) or len(claim) > labels.MAX_CLASSES:
        return []
    return [label for label in claim if isinstance(label, str) and len(label) <= MAX_LABEL_LENGTH]


def _no_data(config: Config) -> Data:
    shape, nothing = task_of(config).reader.input_shape(), np.arange(0)
    examples = Examples(np.empty((0, *shape), np.uint8), nothing)
    return Data(config, examples, (), Split(nothing, nothing, nothing))
