"""Simulated clients, on either engine, named by their partitions."""

import time
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from flwr.app import Message, MessageType, RecordDict
from flwr.serverapp import Grid

from fedthorn.attacks.roles import attacking, coalition
from fedthorn.client_app.instructions import Instructions
from fedthorn.config.schema import Config
from fedthorn.errors import RunError, printable
from fedthorn.launch.flower_internals import CLIENT_RAISED
from fedthorn.launch.sources import code_digest
from fedthorn.runs.folder import Record
from fedthorn.server_app.engines.nursery import worker_died
from fedthorn.tasks.data import prepare
from fedthorn.tasks.learner import steps_per_epoch

START_TIMEOUT = 600


def find_partitions(grid: Grid) -> dict[str, int]:
    """Ask every node for its partition. Nodes are still registering when the ServerApp starts."""
    nodes: dict[str, int] = {}
    expected, deadline = 1, time.monotonic() + START_TIMEOUT
    while len(nodes) < expected:
        if time.monotonic() > deadline:
            raise RunError(f"Only {len(nodes)} nodes answered within {START_TIMEOUT} seconds.")
        unknown = set(grid.get_node_ids()) - set(nodes.values())
        questions = [Message(RecordDict(), node, MessageType.QUERY) for node in unknown]
        for reply in grid.send_and_receive(questions, timeout=START_TIMEOUT):
            if reply.has_error():
                raise RunError(f"A node failed to start: {printable(reply.error.reason, 500)}")
            facts = reply.content.config_records["node"]
            if facts["code"] != code_digest():
                raise RunError(
                    "The simulated clients run other code than the server. Flower's background "
                    "SuperLink was started in another checkout: end it, or use `fedthorn run`."
                )
            nodes[str(facts["partition-id"])] = reply.metadata.src_node_id
            expected = int(str(facts["num-partitions"]))
        time.sleep(0.05)
    return nodes


class Simulated:
    patience = 1  # the same round would fail in the same way

    def __init__(
        self, grid: Grid, nodes: Mapping[str, int], config: Config, memory: Mapping[str, Any]
    ) -> None:
        self.grid, self.nodes, self.config = grid, nodes, config
        self.data, self.seed = prepare(config), config.seed
        self._round = 0

    def roll_call(self) -> Mapping[str, int | None]:
        return {str(client): self.nodes[str(client)] for client in self.data.active}

    def order(self, client: str, round_: int) -> Instructions:
        self._round = round_
        return Instructions(config=self.config, round=round_)

    def exchange(self, messages: Sequence[Message]) -> list[Message]:
        replies = list(self.grid.send_and_receive(messages, timeout=self.config.round_timeout))
        for reply in replies:
            if reply.has_error():
                self._check_survivable(reply)
        return replies

    def _check_survivable(self, failure: Message) -> None:
        """An exception costs an honest client its turn. Anything else ends the run."""
        reason = printable(failure.error.reason, 500)
        if failure.error.code != CLIENT_RAISED:  # Ray never replaces a worker, and keeps using it
            raise worker_died(f"is gone, perhaps for lack of memory ({reason})")
        for client in attacking(self.config, self.data, self._round):
            if self.nodes[str(client)] == failure.metadata.src_node_id:
                raise RunError(
                    f"The attacker {client} crashed in round {self._round}, so the figures would "
                    f"show a defended attack that never happened. {reason}"
                )

    def typical_steps(self, counts: Sequence[float]) -> int:
        sizes = (len(self.data.shares[client]) for client in self.data.active)
        steps = fmean(steps_per_epoch(size, self.config.batch_size) for size in sizes)
        return round(self.config.local_epochs * steps)

    def round_facts(self, round_: int) -> Record:
        return {"attackers": [str(client) for client in attacking(self.config, self.data, round_)]}

    def run_facts(self) -> Record:
        idle = sorted(set(range(self.config.clients)) - set(self.data.active))
        return {
            "deployed": False,
            "attackers": [str(client) for client in sorted(coalition(self.config))],
            "skipped_clients": {str(client): "it holds no training examples" for client in idle},
        }

    def memory(self) -> Mapping[str, Any]:
        return {}
