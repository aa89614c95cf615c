"""The ClientApp's answers that need a model, from a message to its reply."""

from typing import Any

import numpy as np
import torch
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MetricRecord, RecordDict

from fedthorn.attacks.attack import MEMORY
from fedthorn.attacks.scenarios import probe_of
from fedthorn.client_app.assignment import Assignment, assignment, is_simulated
from fedthorn.client_app.gpus import move_to_own_gpu
from fedthorn.client_app.hooks import Forgetting
from fedthorn.client_app.instructions import BASELINE, OWN_FIGURES, REHEARSAL
from fedthorn.client_app.own_figures import own_figures
from fedthorn.client_app.training import Result, rehearse, train_client
from fedthorn.data.personal import FEWEST
from fedthorn.errors import InputError, UnusableDataError
from fedthorn.models.evaluation import Evaluator, as_metrics
from fedthorn.strategies.core.layout import Model
from fedthorn.strategies.flower.wire import decode, encode
from fedthorn.tasks.learners import make_learner


def train(message: Message, context: Context) -> Message:
    task, content = assignment(message, context), RecordDict()
    if is_simulated(context):
        content["worker"] = _prepare_worker(task)
    base = _received_model(message, task)
    hooks = [Forgetting(task.forget)] if task.forget else []
    # Simulated attackers collude through the engine. A deployed one keeps its memory to itself.
    given, kept = (message.content, content) if is_simulated(context) else (context.state,) * 2
    memory = decode(given.array_records.get(MEMORY, ArrayRecord()))
    result = train_client(
        task.data, task.client, task.round, base, hooks, memory, _read_rehearsals(given)
    )
    if result.memory:
        kept[MEMORY] = encode(result.memory)
    content.update(_records(result))
    return Message(content, reply_to=message)


def rehearsal(message: Message, context: Context) -> Message:
    if not is_simulated(context):
        raise InputError("Only a simulated client rehearses.")
    task = assignment(message, context)
    _prepare_worker(task)
    base, learner = _received_model(message, task), make_learner(task.data.config, task.data)
    result = rehearse(learner, task.data, task.client, task.round, base)
    return Message(_records(result), reply_to=message)


def evaluate(message: Message, context: Context) -> Message:
    task = assignment(message, context)
    config, data = task.run_config, task.data
    if len(np.unique(data.rows.group[data.rows.test])) < FEWEST:  # they would give a row away
        raise UnusableDataError("this site has too few examples to set a test set aside")
    learner = make_learner(data.config, data)
    learner.load(_received_model(message, task))
    figures = Evaluator(learner, data.test, probe_of(config, data), config.source_class).measure()
    return Message(RecordDict({"metrics": MetricRecord(as_metrics(figures))}), reply_to=message)


def tell_own_figures(message: Message, context: Context) -> Message:
    task, with_baseline = assignment(message, context), message.metadata.message_type == BASELINE
    if is_simulated(context):
        _prepare_worker(task)
    model = _received_model(message, task)
    figures = own_figures(task.data, task.client, model, with_baseline=with_baseline)
    return Message(RecordDict({"metrics": MetricRecord({**figures})}), reply_to=message)


def _prepare_worker(task: Assignment) -> ConfigRecord:
    torch.set_num_threads(1)  # sums then have one order, so a seed gives the same bytes
    return ConfigRecord({"device": move_to_own_gpu(task.run_config.device)})


def _records(result: Result) -> RecordDict:
    metrics = MetricRecord({"num-examples": result.examples, "train-loss": result.loss})
    return RecordDict({"arrays": encode(result.arrays), "metrics": metrics})


def _read_rehearsals(given: RecordDict) -> dict[int, Result]:
    results = {}
    for name, arrays in given.array_records.items():
        if name.startswith(REHEARSAL):
            client = name.split("/")[1]
            metrics: Any = given.metric_records[f"{REHEARSAL}/{client}/metrics"]
            count, loss = metrics["num-examples"], metrics["train-loss"]
            results[int(client)] = Result(decode(arrays), count, loss)
    return results


def _received_model(message: Message, task: Assignment) -> Model:
    """With `init`, a site also gets what it cannot build itself, such as frozen layers."""
    if start := message.content.array_records.get("start"):
        make_learner(task.data.config, task.data).begin_from(decode(start))
    return decode(message.content.array_records["arrays"])


HANDLERS = {"train": train, f"train.{REHEARSAL}": rehearsal, "evaluate": evaluate}
HANDLERS |= dict.fromkeys((OWN_FIGURES, BASELINE), tell_own_figures)
