"""Our strategy, with sampling that a seed repeats and clients under their stable names."""

import logging
from collections.abc import Iterable, Mapping, Sequence

from flwr.app import ArrayRecord, Message, MessageType, RecordDict

from fedthorn.client_app.instructions import BASELINE
from fedthorn.config.client_lists import names_in, positions_in, sizes_by_position, sizes_in
from fedthorn.config.schema import Config
from fedthorn.detectors.gate.stage import Gate
from fedthorn.models.learner import Learner
from fedthorn.models.reference import Reference
from fedthorn.models.training import train_steps
from fedthorn.server_app.clients import Clients
from fedthorn.strategies.chains import check_model
from fedthorn.strategies.choices import make_strategy
from fedthorn.strategies.core.knowledge import Source
from fedthorn.strategies.core.layout import Model
from fedthorn.strategies.flower.defended import Defended
from fedthorn.strategies.flower.wire import encode
from fedthorn.strategies.numerics.sampling import sampled
from fedthorn.strategies.numerics.seeds import stream
from fedthorn.strategies.stages.forget import Forget
from fedthorn.tasks.reference_examples import reference_examples

log = logging.getLogger("flwr")


def _client_lists(config: Config, clients: Clients) -> tuple[dict[str, int], list[str], list[str]]:
    """The settings `sizes`, `vouch` and `without`, under the names that the records have."""
    if clients.run_facts()["deployed"]:
        return sizes_in(config.sizes), names_in(config.vouch), names_in(config.without)
    names, ids = clients.data.names, clients.data.ids
    return (
        {ids[at]: size for at, size in sizes_by_position(config.sizes, names).items()},
        [ids[at] for at in positions_in(config.vouch, names)],
        [ids[at] for at in positions_in(config.without, names)],
    )


class ScheduledStrategy(Defended):
    asks_clients = True
    stops_early = False  # the quorum decides
    notes_unmatched_names = False  # it knows every client before the first round

    def __init__(self, config: Config, clients: Clients, learner: Learner) -> None:
        examples = reference_examples(config, clients.data)
        sizes, vouch, self._left_out = _client_lists(config, clients)
        super().__init__(
            make_strategy(config.strategy).make(),
            config.defense,
            seed=clients.seed,
            buffers=[name for name in learner.sent if name not in learner.trainable],
            server_update=self._train_on_root_set,
            reference=Reference.of(learner, examples) if examples else None,
            sizes=sizes,
            history_mb=config.history_mb,
            vouch=vouch,
        )
        if config.gate != "off":
            self.guard(Gate.of(config.gate, config.on_alarm))
        check_model(self.pipeline, learner.initial, self.buffers)
        self.config, self.clients, self.learner = config, clients, learner
        self.round = 0
        self.counts: Sequence[float] = ()

    def train_messages(self, server_round: int, arrays: ArrayRecord) -> list[Message]:
        self.round, nodes = server_round, self.clients.list_nodes()
        chosen = sampled(list(nodes), self.config.sampled_of(len(nodes)), self.seed, server_round)
        # Leaving clients out after the draw keeps the rounds in which the others take part.
        chosen = self._asked(chosen) or sampled(self._asked(nodes), 1, self.seed, server_round)
        if server_round == 1 and (
            unknown := {*self.known.vouched, *self.known.sizes} - nodes.keys()
        ):
            log.warning("vouch or sizes names clients that are not here: %s", sorted(unknown))
        forget = self._client_step(len(chosen))
        messages = self.messages({c: nodes[c] for c in chosen}, arrays, MessageType.TRAIN, forget)
        names = {node: client for client, node in nodes.items() if node is not None}
        self.expect(arrays, messages, names, [client for client in chosen if nodes[client] is None])
        return messages

    def evaluate_messages(self, arrays: ArrayRecord) -> list[Message]:
        return self.messages(self.asked_nodes(), arrays, MessageType.EVALUATE)

    def asked_nodes(self) -> dict[str, int | None]:
        nodes = self.clients.list_nodes()
        return {client: nodes[client] for client in self._asked(nodes)}

    def _asked(self, clients: Iterable[str]) -> list[str]:
        return [client for client in clients if client not in self._left_out]

    def _client_step(self, sampled: int) -> Forget | None:
        """Clients forget where the server has no examples to do it on."""
        step = self.pipeline.client_step(self.round, sampled)
        return step if isinstance(step, Forget) and self.known.source == Source.CLIENTS else None

    def messages(
        self,
        nodes: Mapping[str, int | None],
        arrays: ArrayRecord,
        kind: str,
        forget: Forget | None = None,
    ) -> list[Message]:
        instructions = {
            n: self.clients.instructions(c, self.round).model_copy(update={"forget": forget})
            for c, n in nodes.items()
            if n is not None
        }
        model: dict[str, ArrayRecord] = {"arrays": arrays}
        if any(one.config.init != self.config.init for one in instructions.values()):
            # Sites cannot read the server's file, whose weights forgetting and a baseline need.
            with_initial = forget is not None or kind == BASELINE
            model["start"] = encode(self.learner.start(with_initial=with_initial))
        return [
            Message(RecordDict({**model, "config": one.record()}), node, kind)
            for node, one in instructions.items()
        ]

    def _train_on_root_set(self, model: Model) -> Model:
        seed = int(stream(self.seed, "root training", self.round).integers(2**63))
        self.learner.load(model)
        train_steps(
            self.learner, self.clients.data.root, seed, self.clients.typical_steps(self.counts)
        )
        return self.learner.arrays()
