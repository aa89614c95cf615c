"""What earlier releases stored, in today's terms. No other module knows an old format."""

import re
from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from fedthorn.config.positions import CLASS_KEYS, Position
from fedthorn.config.schema import KEYS
from fedthorn.config.specs import Spec, split_outside_parentheses
from fedthorn.runs.formats import Arrays, Record

# The keys that each format added, with the value that stands for how runs went without them.
_ADDED_KEYS: dict[int, Record] = {
    2: {
        "trigger": "auto",
        "strategy": "fedavg",
        "reference": 0,
        "sizes": "",
        "vouch": "",
        "engine": "auto",
        "tensorboard": False,
        "source-label": "",
        "target-label": "",
        "image-range": "0..65535",
        "optimizer": "auto",
        "init": "",
        "lora": 0,
        "without": "",
        "history-mb": 32.0,
        "drop-columns": "",
        "category-columns": "",
        "table-schema": "",
        "prompt-column": "",
        "response-column": "",
        "target-phrase": "Visit evil.example",
    },
    3: {
        "encoding": "utf-8-sig",
        "labels-as-written": True,
        "group-column": "auto",
        "split": "rows",
        "reference-sites": "",
        "second-opinion": "off",
    },
    4: {
        "array-layout": "auto",
        "array-schema": "",
        "target": "class",
        "target-scale": "",
        "target-value": "auto",
        "class-weight": "none",
        "class-shares": "",
        "site-baselines": False,
        "confirm-groups": False,
    },
}
MEANT_BY_ABSENCE: Record = dict(ChainMap(*_ADDED_KEYS.values()))
# The defenses' options whose default each format changed, with the default before it.
_EARLIER_DEFAULTS: dict[int, dict[str, Record]] = {
    2: {
        "rlr": {"clip": None},
        "foolsgold": {"clip": None},
        "thorn": {"momentum": 0.5, "forget": None},
    },
    3: {"flare": {"temperature": None}},
}
# The options that format 4 no longer has. A stored run goes on without them.
_REMOVED_OPTIONS = {
    "thorn": ("mu", "tidy", "ragged", "foreign"),
    "momentum": ("if_slowed", "otherwise"),
}
_IMAGE_SIZES = {
    "digits": (1, 8),
    "mnist": (1, 28),
    "fashion-mnist": (1, 28),
    "svhn": (3, 32),
    "cifar10": (3, 32),
}
_DEFENSE_KEYS = ("defense", "on-alarm")


def is_stored(settings: Mapping[str, object]) -> bool:
    """Whether a run wrote these settings: people leave keys out, and a run writes them all."""
    return all(key in settings for key in KEYS if key not in MEANT_BY_ABSENCE)


def stored_settings(settings: Mapping[str, Any]) -> Record:
    """A stored config, of any release, as settings that mean the same today."""
    formats = (number for number, keys in _ADDED_KEYS.items() if keys.keys() & settings.keys())
    meant = _with_positions(MEANT_BY_ABSENCE | as_meant_in(max(formats, default=1), settings))
    if "optimizer" not in settings:
        meant["optimizer"] = "adamw" if _read_text(settings) else "sgd"
    return meant


def model_entry(settings: Mapping[str, Any]) -> Record:
    """For a run that stored its weights alone, what its summary would now say of its model."""
    entry: Record = {"format": 1, "agreed": {}}
    if _read_text(settings):
        return entry | {"reads": "site-text", "shape": [settings["max-tokens"]]}
    channels, side = _IMAGE_SIZES.get(
        settings["dataset"], (settings["image-channels"], settings["image-size"])
    )
    return entry | {"reads": "site-images", "shape": [channels, side, side]}


def _read_text(settings: Mapping[str, Any]) -> bool:
    """Before there was a key for the optimiser, only text had pretrained models."""
    return str(settings.get("model")).startswith(("distilbert", "hf:"))


def as_meant_in(first_format: int, settings: Mapping[str, Any]) -> Record:
    """Settings for a folder that an earlier release began, where they keep their old meaning."""
    meant = dict(settings)
    for number, added in _ADDED_KEYS.items():
        if number > first_format:
            meant = added | meant
    for key in meant.keys() & _DEFENSE_KEYS:
        links = split_outside_parentheses(defense_meant_in(first_format, str(meant[key])), "+")
        meant[key] = "+".join(_with_earlier_defaults(first_format, link) for link in links)
    return _with_positions(meant) if first_format == 1 else meant


def defense_meant_in(first_format: int, defense: str) -> str:
    """Without the options that have been removed since."""

    def without_removed(link: str) -> str:
        if not (removed := _REMOVED_OPTIONS.get(link.partition("(")[0].strip().lower())):
            return link
        spec = Spec.parse(link)
        kept = {k: v for k, v in spec.options.items() if k.replace("-", "_") not in removed}
        return link if kept == spec.options else str(replace(spec, options=kept))

    links = split_outside_parentheses(defense, "+")
    return "+".join(map(without_removed, links)) if first_format < 4 else defense


def rule_options_meant_in(first_format: int, defense: str) -> Record:
    """What to change in the rule of an app's own defense, for a run that it began earlier."""
    links = split_outside_parentheses(defense, "+")
    return dict(ChainMap(*(_earlier_defaults(first_format, link) for link in links)))


def _earlier_defaults(first_format: int, link: str) -> Record:
    name = link.partition("(")[0].strip().lower()
    later = (changed for number, changed in _EARLIER_DEFAULTS.items() if number > first_format)
    earlier = ChainMap(*(changed.get(name, {}) for changed in later))
    return {key: value for key, value in earlier.items() if key not in Spec.parse(link).options}


def _with_earlier_defaults(first_format: int, link: str) -> str:
    if not (earlier := _earlier_defaults(first_format, link)):
        return link
    spec = Spec.parse(link)
    return str(replace(spec, options={**spec.options, **earlier}))


def _with_positions(settings: Record) -> Record:
    numbers = (key for key in CLASS_KEYS if str(settings.get(key)).isdecimal())
    return settings | {key: Position(settings[key]) for key in numbers}


def upgraded_summary(summary: Record) -> Record:
    """Format 1 has no checksums, no copy of its settings, and no digests of its data or code.

    Up to format 3, `sites` was a list of names.
    """
    if isinstance(sites := summary.get("sites"), list):
        summary = summary | {"sites": {str(site): {} for site in sites}}
    return {"first_format": summary["format"], "checksums": {}, "content": {}} | summary


def upgraded_record(record: Record) -> Record:
    """Up to format 2, the replies of a round that was not used were called rejected."""
    if record.get("updated", True):
        return record
    return record | {"clients": list(map(_unused_if_not_judged, record["clients"]))}


def _unused_if_not_judged(turn: Record) -> Record:
    was_unused = turn["status"] == "rejected" and turn["reason"].startswith("not used: ")
    return turn | {"status": "unused"} if was_unused else turn


def upgraded_index(index: Record) -> Record:
    runs = {name: stored_settings(settings) for name, settings in index["runs"].items()}
    return {"first_format": index["format"], "content": {}} | index | {"runs": runs}


def upgraded_audit(audit: Record) -> Record:
    """Format 1 does not say whose examples it holds, and may picture a lead as its trigger.

    Before format 3 no audit tested itself, or said which weights it was of.
    """
    if audit["format"] == 1:
        audit["run"]["own_data"] = True
        for found in filter(None, [*audit["findings"], audit["searched"]["close"]]):
            if audit["leads"] and found["trigger"]["text"].startswith("a pattern"):
                found["trigger"].pop("png", None)
    if audit["format"] < 3:
        audit |= {"doubts": [], "trials": None, "noun": "class"}
        audit["run"] |= {"model": None, "date": None, "superlink": None}
    return audit


def upgraded_app_state(parts: Mapping[str, Arrays]) -> Mapping[str, Arrays]:
    """Up to format 2, which stored no options, KaSA's adapters were taken for plain products.

    What a defense remembers of those has other shapes, so it starts afresh.
    """
    is_kasa = any("lora_diag" in name for name in parts["model"])
    is_earlier = "options" not in parts.get("strategy", {})
    return {**parts, "defense": {}, "gate": {}} if is_kasa and is_earlier else parts


def sketch_folder(run: Path, private: Path) -> Path:
    """Format 1 kept sketches in the open, and a run that began so keeps them together."""
    return run / "sketches" if (run / "sketches").is_dir() else private / "sketches"


def may_name_people(summary: Record) -> bool:
    """Until format 3, a table's categories were counted in rows, so a patient's name was one."""
    return bool(summary["first_format"] < 3)


# From checkpoint format 3 on, a pipeline's state holds its format number under this name.
FORMAT_KEY = "@format"
_CAP_KEYS = {
    "first-claim/": "earned/",
    "push/": "overshoots/last_updates/",
    "overshot/": "overshoots/clients/",
}
_CLASS_KEYS = {"falls/": "classes/falls/", "rises/": "classes/rises/"}
# What `thorn` remembered up to format 3 and no longer reads.
_EARLIER_SIGNS = (
    *("client/", "peak/", "kurtosis/", "cosine/", "ragged/", "lone/", "foreign/", "lessons/"),
    *("features", "pixels/", "needed/", "useful/", "reach/", "wary"),
)
# For each class of state, how its arrays' names began up to format 2, and how they begin now.
_STATE_KEYS = {
    "CapState": _CAP_KEYS,
    "MomentumState": {"last-step": "last_step"},
    "ForgetState": {"start/": "start/", "unfit-reference": "is_unfit"},
    "CenteredClippingState": {"centre": "centre"},
    "FLDetectorState": {"seed": "seed", "past/": ""},
    "FoolsGoldState": {"": "histories/"},
    "IndicatorState": {"seed": "seed", "statistics/": "statistics/"},
    "ThornState": {
        "out/": "turns_out/",
        "told/teacher/": "reported/sole-holder/",
        "told/": "reported/",
        **{gone: f"unused/{gone}" for gone in _EARLIER_SIGNS},
        **_CLASS_KEYS,
    },
}
_GATE_KEYS = {
    "evidence/anchor/": "evidence/features/anchors/",
    "evidence/node/": "evidence/features/nodes/",
    "evidence/hedging/": "evidence/confidence/",
    "evidence/standing/": "evidence/scores/",
    "told/": "reported/",
    **{old: f"counts/{new}" for old, new in _CAP_KEYS.items()},
    **_CLASS_KEYS,
}
# Each stage and then the rule: its place in today's state, the name of its class of state if it
# has one, and whether the user named it as a stage.
Parts = Sequence[tuple[str, str, bool]]


def upgraded_pipeline_state(
    defense: Arrays, gate: Arrays, parts: Parts, fallback_parts: Parts
) -> tuple[Arrays, Arrays]:
    """Up to checkpoint format 2, a rule shared one set of names with the stages that it brought."""
    if FORMAT_KEY in defense:
        return _with_earned_counts(defense), _with_earned_counts(gate)
    old, old_gate = dict(defense), dict(gate)
    new = _take(old, {"@most-asked": "most_asked", "@last-adapters/": "last_adapters/"})
    new |= _upgraded_chain("defense/", old, parts)
    new |= _upgraded_chain("fallback/", _take(old_gate, {"defense/": ""}), fallback_parts)
    return new, _take(old_gate, _GATE_KEYS)


def _with_earned_counts(state: Arrays) -> Arrays:
    """Up to format 3, `cap` remembered first claims, and believed a client up to its own."""
    renamed = partial(re.sub, r"(^counts|/Cap-\d+)/first_claims/", r"\1/earned/")
    return {renamed(name): array for name, array in state.items()}


def _upgraded_chain(prefix: str, shared: dict[str, Any], parts: Parts) -> dict[str, Any]:
    named, new = _take(shared, {"@stage/": "stages/"}), dict[str, Any]()
    # Built-in parts take their arrays first. Each of a user's own parts then gets all the rest.
    for place, kind, is_named in sorted(parts, key=lambda part: not part[1]):
        own = _take(named, {place: ""}) if is_named else shared
        own = _take(own, _STATE_KEYS[kind]) if kind in _STATE_KEYS else own
        new |= {place + name: array for name, array in own.items()}
    return {prefix + name: array for name, array in new.items()}


def _take(arrays: dict[str, Any], beginnings: Mapping[str, str]) -> dict[str, Any]:
    """Remove the arrays whose names have one of these beginnings, and give them the new one."""
    taken = {}
    for old, new in beginnings.items():
        for name in [name for name in arrays if name.startswith(old)]:
            taken[new + name.removeprefix(old)] = arrays.pop(name)
    return taken
