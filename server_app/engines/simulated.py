"""Simulated clients, on either engine, named by their partitions."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from statistics import fmean
from typing import Any

from flwr.app import Message, MessageType, RecordDict

from fedthorn.attacks import make_attack
from fedthorn.attacks.attack import MEMORY
from fedthorn.attacks.roles import active_members, attacking, coalition
from fedthorn.attacks.trigger import Memory
from fedthorn.client_app.instructions import REHEARSAL, Instructions, allowed_seconds
from fedthorn.config.schema import Config
from fedthorn.errors import RunError, printable
from fedthorn.launch.flower_internals import CLIENT_CRASHED, CLIENT_RAISED
from fedthorn.models.training import steps_per_epoch
from fedthorn.runs.formats import Record
from fedthorn.server_app.clients import worker_died
from fedthorn.strategies.flower.replies import with_content
from fedthorn.strategies.flower.wire import decode, encode
from fedthorn.tasks.catalog import task_of
from fedthorn.tasks.federated_data import prepare


class Simulated:
    patience = 1  # the same round would fail in the same way

    def __init__(
        self,
        send: Callable[[Sequence[Message], float], list[Message]],
        nodes: Mapping[str, int],
        config: Config,
        memory: Mapping[str, Any],
    ) -> None:
        """`send` gives the replies that arrive within so many seconds."""
        self._send, self.nodes, self.config = send, nodes, config
        self.data, self.seed = prepare(config), config.seed
        self._round = 0
        self._devices: set[str] = set(memory.get("devices", ()))
        self.attack_memory: Memory = {}

    def list_nodes(self) -> Mapping[str, int | None]:
        return {self.data.ids[client]: self.nodes[str(client)] for client in self.data.active}

    def instructions(self, client: str, round_: int) -> Instructions:
        self._round = round_
        return Instructions(config=self.config, round=round_)

    def exchange(self, messages: Sequence[Message]) -> list[Message]:
        seconds = allowed_seconds(self.config, messages[0].metadata.message_type)
        replies = self._send(self._with_shared(messages), seconds)
        for reply in replies:
            if reply.has_error():
                self._check_survivable(reply)
            elif worker := reply.content.pop("worker", None):
                self._devices.add(str(worker["device"]))
                if kept := reply.content.array_records.pop(MEMORY, None):
                    self.attack_memory = decode(kept)  # the same in every attacker's reply
        return replies

    def _with_shared(self, messages: Sequence[Message]) -> Sequence[Message]:
        """What the attackers share goes into copies, so the strategy's messages never hold it."""
        nodes = {self.nodes[str(c)] for c in active_members(self.config, self.data, self._round)}
        if not (theirs := [m for m in messages if m.metadata.dst_node_id in nodes]):
            return messages
        shared = self._rehearsals(theirs[0])
        if self.attack_memory:
            shared[MEMORY] = encode(self.attack_memory)
        return [
            with_content(message, RecordDict({**message.content, **shared}))
            if shared and message.metadata.dst_node_id in nodes
            else message
            for message in messages
        ]

    def _rehearsals(self, message: Message) -> RecordDict:
        """Each colluder's honest reply. If one is missing, its partners train it themselves."""
        members = {self.nodes[str(client)]: client for client in coalition(self.config)}
        is_training = message.metadata.message_type == MessageType.TRAIN
        if not (is_training and make_attack(self.config.attack).colludes and len(members) > 1):
            return RecordDict()
        kind = f"{MessageType.TRAIN}.{REHEARSAL}"
        messages = [Message(message.content, node, kind) for node in members]
        replies = self._send(messages, self.config.round_timeout)
        return RecordDict(
            {
                f"{REHEARSAL}/{members[reply.metadata.src_node_id]}/{name}": record
                for reply in replies
                if not reply.has_error()
                for name, record in reply.content.items()
            }
        )

    def _check_survivable(self, failure: Message) -> None:
        """An exception costs an honest client only this round. Anything else ends the run."""
        reason = printable(failure.error.reason, 500)
        if failure.error.code == CLIENT_CRASHED:  # whom it hits is a matter of timing
            raise RunError(
                f"The GPU failed in round {self._round}. {reason} If it lacks memory, free some or "
                "start fewer workers, as `taskset -c 0 fedthorn run` does. The finished rounds are "
                "kept; continue with --resume."
            )
        if failure.error.code != CLIENT_RAISED:  # Ray never replaces a worker, and keeps using it
            raise worker_died(f"is gone, perhaps for lack of memory ({reason})")
        for client in active_members(self.config, self.data, self._round):
            if self.nodes[str(client)] == failure.metadata.src_node_id:
                raise RunError(
                    f"The attacker {self.data.ids[client]} crashed in round {self._round}, so the "
                    f"figures would show a defended attack that never happened. {reason}"
                )

    def typical_steps(self, counts: Sequence[float]) -> int:
        sizes = (len(self.data.shares[client]) for client in self.data.active)
        steps = fmean(steps_per_epoch(size, self.config.batch_size) for size in sizes)
        return round(self.config.local_epochs * steps)

    def round_facts(self, round_: int) -> Record:
        return {"attackers": [self.data.ids[c] for c in attacking(self.config, self.data, round_)]}

    def run_facts(self) -> Record:
        idle = sorted(set(range(self.config.clients)) - set(self.data.active))
        names = self.data.sites.names if self.data.sites else ()
        return {
            "deployed": False,
            "data_notes": self.data.notes,
            "reference_vouched": self.data.rows.is_vouched,
            "client_names": {str(client): name for client, name in enumerate(names)},
            "client_devices": sorted(self._devices),
            "attackers": [self.data.ids[client] for client in sorted(coalition(self.config))],
            "skipped_clients": {self.data.ids[c]: "it holds no training examples" for c in idle},
            "class_counts": self._class_counts,
        }

    @cached_property
    def _class_counts(self) -> dict[str, list[int]]:
        labels, classes = self.data.everything.labels, len(self.data.classes)
        count = task_of(self.config).target.counts
        counts = (count(labels[share], classes) for share in self.data.shares)
        return {self.data.ids[client]: own for client, own in enumerate(counts) if own}

    def memory(self) -> Mapping[str, Any]:
        return {"devices": sorted(self._devices)}
