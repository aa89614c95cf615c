"""Matching a round's Flower replies to the clients that were asked."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid

from fedthorn.errors import printable
from fedthorn.strategies.core.layout import Layout
from fedthorn.strategies.core.validation import Intake, InvalidReplyError, Submission, admit
from fedthorn.strategies.core.verdicts import Status, Verdict
from fedthorn.strategies.flower.wire import decode

T = TypeVar("T")


def registered_names(grid: Grid) -> dict[int, str]:
    """The names that the operator gave to nodes. A shared name also gets its key's fingerprint."""
    try:
        nodes = [node for node in grid.get_nodes() if node.name]
    except (AttributeError, NotImplementedError):  # not every Grid knows more than node ids
        return {}
    uses = Counter(printable(node.name) for node in nodes)
    return {
        node.node_id: name
        if uses[name := printable(node.name)] == 1
        else f"{name} ({hashlib.sha256(node.public_key).hexdigest()[:8]})"
        for node in nodes
    }


def records_of(content: RecordDict, kind: type[T]) -> dict[str, T]:
    """Like Flower's `metric_records` and `array_records`, which cost ten times as much."""
    return {name: record for name, record in content.items() if isinstance(record, kind)}


def claimed_count(content: RecordDict, count_key: str) -> object:
    records = records_of(content, MetricRecord).values()
    return next((record[count_key] for record in records if count_key in record), None)


@dataclass(frozen=True)
class Inbox:
    """What was sent in one round, to whom, and under which keys the answers are expected."""

    arrays: ArrayRecord
    messages: Sequence[Message]
    names: Mapping[int, str]
    buffers: Sequence[str] | None
    arrays_key: str
    count_key: str
    offline: Sequence[str] = ()

    def name(self, node: int) -> str:
        return self.names.get(node, str(node))

    def by_client(self, replies: Iterable[Message]) -> dict[str, Message]:
        """Each client's first reply."""
        asked = {sent.metadata.message_id: sent.metadata.dst_node_id for sent in self.messages}
        asked.pop("", None)
        found: dict[str, Message] = {}
        for reply in replies:
            node = reply.metadata.src_node_id
            if reply.has_error():  # the SuperLink answers in its own name for a node that died
                node = asked.get(reply.metadata.reply_to_message_id, node)
            found.setdefault(self.name(node), reply)
        return found

    def admit(self, replies: Mapping[str, Message]) -> Intake:
        base = decode(self.arrays)
        return admit(base, Layout.of(base, self.buffers), self._arrivals(replies))

    def _arrivals(self, replies: Mapping[str, Message]) -> Iterator[Submission | Verdict]:
        asked = {self.name(sent.metadata.dst_node_id) for sent in self.messages}
        for client in self.offline:
            yield Verdict(Status.NO_REPLY, "not connected when the round began", client=client)
        for client in asked - replies.keys():
            yield Verdict(Status.NO_REPLY, "no reply before the round ended", client=client)
        for client, reply in replies.items():
            if reply.has_error():
                reason = f"error {reply.error.code}: {printable(reply.error.reason, 300)}"
                yield Verdict(Status.NO_REPLY, reason, client=client)
                continue
            try:
                arrays = decode(self.array_record(reply.content))
            except InvalidReplyError as fault:
                yield Verdict(Status.INVALID, str(fault), client=client)
                continue
            yield Submission(client, arrays, claimed_count(reply.content, self.count_key))

    def array_record(self, content: RecordDict) -> ArrayRecord:
        records = records_of(content, ArrayRecord)
        if self.arrays_key in records:
            return records[self.arrays_key]
        if len(records) != 1:
            raise InvalidReplyError(f"the reply holds {len(records)} ArrayRecords, not one")
        return next(iter(records.values()))
