"""Each site's figures for a finished model, as the summary's `sites` holds them."""

import logging
from collections.abc import Mapping
from functools import cache, partial

from flwr.app import Message

from fedthorn.client_app.instructions import BASELINE, OWN_FIGURES
from fedthorn.errors import RunError, cause, printable
from fedthorn.models.site_scores import ALONE, GAIN, MARGIN, TOLD, Answers, site_scores
from fedthorn.runs.formats import Record
from fedthorn.runs.site_figures import (
    MISSING,
    NO_BASELINE,
    TOO_FEW,
    UNANSWERED,
    verdict,
)
from fedthorn.server_app.strategy import ScheduledStrategy
from fedthorn.strategies.core.validation import finite_number
from fedthorn.strategies.flower.wire import encode
from fedthorn.tasks.site_rows import own_test_rows, seen_test_set

_LARGEST = 1e12
# Those that are no share from 0 to 1.
_RANGES = {"r2": (-_LARGEST, 1.0), "mae": (0.0, _LARGEST)}

log = logging.getLogger("flwr")


def figures_by_site(strategy: ScheduledStrategy) -> dict[str, Record]:
    """Of the model in the strategy's learner. No failure here may cost a trained model."""
    known = strategy.clients.run_facts().get("sites", ())
    sites: dict[str, Record] = {site: {MISSING: "it is no longer asked"} for site in known}
    try:
        is_deployed = strategy.clients.run_facts()["deployed"]
        sites |= _asked(strategy, OWN_FIGURES) if is_deployed else _measured_here(strategy)
        if strategy.config.site_baselines:
            log.info("fedthorn: each site now trains alone")
            for site, entry in _asked(strategy, BASELINE).items():
                sites[site] = _with_baseline(sites.get(site, entry), entry)
    except Exception as error:
        why = str(error) if isinstance(error, RunError) else cause(error)
        log.warning("fedthorn: the sites' own figures are incomplete. %s", why)
        failed = {MISSING: f"the server could not ask it ({printable(why, 200)})", UNANSWERED: True}
        sites = {site: _with_baseline(entry, failed) for site, entry in sites.items()}
    return sites


def entry_from(claim: Mapping[str, object], name: str) -> Record:
    """What can be used of a site's `site_scores`, in which it may have put anything.

    Models are compared by the figure of this `name`.
    """
    examples = finite_number(claim.get("examples"))
    if not claim:
        return {MISSING: TOO_FEW}
    if not (examples and 1 <= examples < _LARGEST and (own := _figures(claim, ""))):
        return {MISSING: "its reply held no usable figures"}
    entry: Record = {"examples": int(examples), "figure": name} | own
    if not (alone := _figures(claim, ALONE)):
        return entry
    entry["alone"] = alone
    if name not in own.keys() & alone.keys():
        return entry
    gain, interval = _rounded(own[name] - alone[name]), None
    margins = [finite_number(claim.get(lead + MARGIN)) or 0 for lead in ("", ALONE, GAIN)]
    if all(0 < margin < _LARGEST for margin in margins):
        low, high = _RANGES.get(name, (0.0, 1.0))
        entry["interval"] = _interval(own[name], margins[0], low, high)
        alone["interval"] = _interval(alone[name], margins[1], low, high)
        interval = _interval(gain, margins[2], low - high, high - low)
    return entry | {"gain": {"value": gain, "interval": interval, "verdict": verdict(interval)}}


def _figures(claim: Mapping[str, object], lead: str) -> Record:
    figures = {}
    for name in TOLD:
        value, (low, high) = finite_number(claim.get(lead + name)), _RANGES.get(name, (0, 1))
        if value is not None and low <= value <= high:
            figures[name] = _rounded(value)
    return figures


def _interval(value: float, margin: float, low: float, high: float) -> list[float]:
    return [_rounded(max(low, value - margin)), _rounded(min(high, value + margin))]


def _rounded(value: float) -> float:
    return float(f"{value:.6g}")


def _with_baseline(earlier: Record, entry: Record) -> Record:
    """A site that fails to train alone keeps the figures that it gave before."""
    if "alone" in entry or MISSING in earlier:
        return entry
    why = entry.get(MISSING, "its own model gave no usable figures")
    return earlier | {NO_BASELINE: why} | {key: entry[key] for key in entry.keys() & {UNANSWERED}}


def _measured_here(strategy: ScheduledStrategy) -> dict[str, Record]:
    """Simulated clients' rows are in the server's test set, so one pass serves them all."""
    data, asked = strategy.clients.data, strategy.asked_nodes()
    answers_to = cache(partial(Answers, strategy.learner))
    sites = {}
    for client in (client for client in data.active if data.ids[client] in asked):
        answers, rows = answers_to(seen_test_set(data, client)), own_test_rows(data, client)
        groups = data.rows.group[data.rows.test[rows]]
        sites[data.ids[client]] = entry_from(
            site_scores(answers, rows, groups), answers.target.headline
        )
    return sites


def _asked(strategy: ScheduledStrategy, kind: str) -> dict[str, Record]:
    nodes, name = strategy.asked_nodes(), strategy.learner.target.headline
    messages = strategy.messages(nodes, encode(strategy.learner.arrays()), kind)
    replies = {reply.metadata.src_node_id: reply for reply in strategy.clients.exchange(messages)}
    return {
        site: _entry_of(replies.get(node), name)
        if node is not None
        else _unanswered("it was offline")
        for site, node in nodes.items()
    }


def _entry_of(reply: Message | None, name: str) -> Record:
    if reply is None:
        return _unanswered("it did not reply in time")
    if reply.has_error():
        return _unanswered(f"it gave no answer ({printable(reply.error.reason, 200)})")
    return entry_from(reply.content.metric_records.get("metrics", {}), name)


def _unanswered(why: str) -> Record:
    return {MISSING: why, UNANSWERED: True}
