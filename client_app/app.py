"""The ClientApp. Loading it does not import torch, which takes seconds."""

import logging
import re
from collections.abc import Callable
from typing import Any

from flwr.app import ConfigRecord, Context, Message, RecordDict
from flwr.clientapp import ClientApp

from fedthorn.client_app.assignment import assignment, is_simulated, site_of
from fedthorn.client_app.instructions import BASELINE, OWN_FIGURES, RAN_BUNDLE, REHEARSAL, SHARES
from fedthorn.client_app.packing import packing_mod
from fedthorn.data.targets.balance import told_shares
from fedthorn.errors import InputError, UnusableDataError, cause
from fedthorn.launch import environment
from fedthorn.launch.flower_internals import (
    CLIENT_CRASHED,
    CLIENT_RAISED,
    error_reply,
    runs_from_bundle,
)
from fedthorn.launch.sources import code_digest
from fedthorn.tasks.catalog import task_of
from fedthorn.tasks.site_data import site_facts, site_for, site_labels

# Under `flwr run`, Flower loads this module just before it starts Ray.
environment.keep_local()

# torch raises most of these as plain RuntimeErrors.
_GPU_FAULT = re.compile(r"\b(CUDA|HIP|cuDNN) (error|out of memory)")

log = logging.getLogger("flwr")


def report_errors(
    message: Message, context: Context, handle: Callable[[Message, Context], Message]
) -> Message:
    """A simulation gets an error's cause. A site keeps it: it may hold a path or a row of data."""
    try:
        return handle(message, context)
    except Exception as error:
        if is_simulated(context):
            log.exception("Client %s failed.", context.node_config["partition-id"])
            code = CLIENT_CRASHED if _GPU_FAULT.search(str(error)) else CLIENT_RAISED
            return error_reply(message, code, cause(error))
        log.exception("This site could not answer the server.")
        kind = InputError if isinstance(error, InputError) else type(error)
        told = str(error) if isinstance(error, UnusableDataError) else kind.__name__
        return error_reply(message, CLIENT_RAISED, f"{told}; the site's own log has the details")


def report_bundle(
    message: Message, context: Context, handle: Callable[[Message, Context], Message]
) -> Message:
    """A site of an earlier release runs this very code, so only this can tell its operator."""
    reply = handle(message, context)
    if not is_simulated(context) and runs_from_bundle():
        log.warning(
            "This site runs the code that the server sent. Unless it has server-app=true, it has "
            "an earlier release of fedthorn, or none: install the server's to run only its own."
        )
        reply.content[RAN_BUNDLE] = ConfigRecord()
    return reply


app = ClientApp(mods=[report_errors, report_bundle, packing_mod])


@app.query()
def introduce(message: Message, context: Context) -> Message:
    if is_simulated(context):
        facts = {key: context.node_config[key] for key in ("partition-id", "num-partitions")}
        content = RecordDict({"node": ConfigRecord({**facts, "code": code_digest()})})
    else:
        question = message.content.config_records.get("config", ConfigRecord())
        site = site_for(site_of(context), str(question.get("target", "auto")))
        dropped: Any = question.get("drop-columns", [])
        content = RecordDict(
            {
                "node": ConfigRecord({"labels": list(site_labels(site)) if site.data else []}),
                "facts": ConfigRecord({**site_facts(site, dropped)} if site.data else {}),
            }
        )
    return Message(content, reply_to=message)


@app.query(SHARES.partition(".")[2])
def tell_shares(message: Message, context: Context) -> Message:
    data = assignment(message, context).data
    labels = data.everything.labels[data.shares[0]]
    shares = told_shares(task_of(data.config).target.counts(labels, len(data.classes)), len(labels))
    return Message(RecordDict({"node": ConfigRecord({"shares": shares})}), reply_to=message)


@app.train()
@app.train(REHEARSAL)
@app.evaluate()
@app.evaluate(OWN_FIGURES.partition(".")[2])
@app.evaluate(BASELINE.partition(".")[2])
def use_model(message: Message, context: Context) -> Message:
    from fedthorn.client_app.handlers import HANDLERS

    return HANDLERS[message.metadata.message_type.removesuffix(".default")](message, context)
