"""One federation, trained in this process by fedthorn's own clients and pipeline.

It gives the model that `fedthorn run` does, without the messages and the run folder, which take
longer than the training of a small federation.
"""

from collections import Counter
from collections.abc import Collection
from typing import Any

import numpy as np

from fedthorn.attacks.roles import coalition
from fedthorn.attacks.scenarios import probe_of
from fedthorn.client_app.hooks import Forgetting
from fedthorn.client_app.training import train_client
from fedthorn.config.schema import Config
from fedthorn.errors import RunError
from fedthorn.models.evaluation import Evaluator
from fedthorn.models.reference import Reference
from fedthorn.strategies.chains import DefenseLike, make_defense
from fedthorn.strategies.core.knowledge import Knowledge
from fedthorn.strategies.core.pipeline import PipelineState
from fedthorn.strategies.core.validation import Submission, receive
from fedthorn.strategies.numerics.sampling import sampled
from fedthorn.strategies.rounds import defend
from fedthorn.tasks.federated_data import prepare
from fedthorn.tasks.learners import make_learner
from fedthorn.tasks.reference_examples import reference_examples

# Figures are means of so many last rounds. A site is out for good if it is out in its last turns.
LAST_ROUNDS, LAST_TURNS = 3, 5


def train(config: Config, defense: DefenseLike, without: Collection[int] = ()) -> dict[str, Any]:
    """The figures of a run, in which the clients `without` take no part."""
    data, pipeline = prepare(config), make_defense(defense)
    learner, examples = make_learner(config, data), reference_examples(config, data)
    known = Knowledge(probe=examples and Reference.of(learner, examples), asks_clients=True)
    buffers = [name for name in learner.sent if name not in learner.trainable]
    evaluator = Evaluator(learner, data.test, probe_of(config, data), config.source_class)
    model, state, memory = learner.initial, PipelineState(), {}
    measured, turns = [], {client: [] for client in data.active}
    for number in range(1, config.rounds + 1):
        asked = sampled(data.active, config.sampled_of(len(data.active)), config.seed, number)
        asked = [client for client in asked if client not in without]
        earlier = [state] if hasattr(state.defense, "suspicion") else []  # for commit 7985c67
        step = None if examples else pipeline.client_step(number, len(asked), *earlier)
        hooks = [Forgetting(step)] if step else []
        replies = {data.ids[c]: train_client(data, c, number, model, hooks, memory) for c in asked}
        memory = next((reply.memory for reply in replies.values() if reply.memory), memory)
        sent = (Submission(name, one.arrays, one.examples) for name, one in replies.items())
        done = defend(pipeline, receive(model, buffers, sent), number, config.seed, state, known)
        model, state = done.model, done.state
        counts = [replies[verdict.client].examples for verdict in done.verdicts]
        each = np.array([verdict.weight or 0 for verdict in done.verdicts]) / counts
        for verdict, own in zip(done.verdicts, each, strict=True):
            turn = verdict in done.report.excluded, 2 * own < np.median(each)
            turns[data.ids.index(verdict.client)].append(turn)
        if number > config.rounds - LAST_ROUNDS:
            learner.load(model)
            try:
                measured.append(evaluator.measure())
            except RunError:  # it diverged
                measured = [{"accuracy": 0, "attack_success": 0, "recalls": []}]
                break
    return _figures(measured) | _left_out(turns, coalition(config))


def _figures(measured: list[dict[str, Any]]) -> dict[str, Any]:
    def mean(key: str) -> Any:
        values = np.nan_to_num(np.array([figures[key] for figures in measured], float))
        return values.mean(axis=0).round(4).tolist()

    return {key: mean(key) for key in ("accuracy", "attack_success", "recalls")}


def _left_out(
    turns: dict[int, list[tuple[bool, bool]]], attackers: Collection[int]
) -> Counter[str]:
    """Each turn says if the client was out, and if its examples had under half the usual weight."""
    tally = Counter[str]()
    for client, own in turns.items():
        who, is_out = "attackers" if client in attackers else "honest", [out for out, _ in own]
        tally[f"{who}_turns"] += len(own)
        tally[f"{who}_out"] += sum(is_out)
        tally[f"{who}_halved"] += sum(bool(halved) for _, halved in own)
        tally[f"{who}_for_good"] += sum(is_out[-LAST_TURNS:]) == LAST_TURNS
    return tally
