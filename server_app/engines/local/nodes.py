"""The local engine's nodes: Flower's messages reach our ClientApp with no SuperLink and no Ray."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from flwr.app import Context, Message, RecordDict, UserConfig

from fedthorn.client_app.assignment import LocalContext
from fedthorn.config.schema import Config
from fedthorn.launch.flower_internals import RUN_ID, enter_run, give_id
from fedthorn.server_app.engines.simulated import Simulated

# A message or its reply, with the context of the node that it is for or from.
NodeMessage = tuple[Message, Context]
# Runs the ClientApp on each, and gives the replies that come within the timeout, in any order.
Deliver = Callable[[Sequence[NodeMessage], float | None], Iterable[NodeMessage]]


def local_clients(
    nodes: Sequence[int], deliver: Deliver, config: Config, memory: Mapping[str, Any]
) -> Simulated:
    """Node `nodes[i]` is client i."""
    enter_run()
    contexts: dict[int, Context] = {}
    for client, node in enumerate(nodes):
        settings: UserConfig = {"partition-id": client, "num-partitions": len(nodes)}
        contexts[node] = LocalContext(RUN_ID, node, settings, RecordDict(), {})

    def send(messages: Sequence[Message], timeout: float) -> list[Message]:
        for message in messages:
            give_id(message)
        jobs = [(message, contexts[message.metadata.dst_node_id]) for message in messages]
        replies = list(deliver(jobs, timeout))
        contexts.update({context.node_id: context for _, context in replies})
        return [reply for reply, _ in replies]

    return Simulated(send, {str(client): node for client, node in enumerate(nodes)}, config, memory)
