"""What happened, in plain words."""

from collections import Counter
from collections.abc import Sequence

from fedthorn.config.schema import Config
from fedthorn.config.specs import Spec
from fedthorn.reporting.comparison import Comparison, Group, control_of
from fedthorn.runs.folder import Record

WORKING_BACKDOOR = 0.5
REAL_ACCURACY_LOSS = 0.02
SHOWS_NOTHING = "so this shows nothing about the defenses"


def protection(config: Config) -> str:
    if config.gate == "off":
        return config.defense
    gate = "the gate" if config.gate == "default" else f"the gate {config.gate}"
    return f"{config.defense} behind {gate}" + (
        "" if config.on_alarm == "exclude" else f" (on alarm: {config.on_alarm})"
    )


def run_headline(config: Config, summary: Record, records: Sequence[Record]) -> str:
    rounds = f"{len(records)} round{'s' * (len(records) != 1)}"
    if summary["status"] == "failed":
        return f"The run failed after {rounds}. {summary.get('error', '')}"
    if summary["status"] != "completed":
        return f"The run has not finished: it has {rounds} of {config.rounds}."
    threat = "no attack"
    if summary.get("deployed"):
        threat = f"{len(summary['sites'])} sites"
    elif attackers := len(summary["attackers"]):
        threat = f"{attackers} of {config.clients} clients running {config.attack}"
    text = f"With {threat}, {protection(config)} "
    if summary["accuracy"] is None:
        text += f"ran {rounds}, but no site could evaluate the model"
    else:
        text += f"reached {summary['accuracy']:.1%} accuracy in {rounds}"
    if (success := summary["attack_success"]) is not None:
        text += f", and the backdoor worked on {success:.1%} of triggered inputs"
        if _starts_late(config) and summary["attack_success_peak"] > success:
            text += f" ({summary['attack_success_peak']:.1%} at its peak)"
    if config.gate != "off":
        alarms = sum(record["gate"]["alarm"] for record in records if "gate" in record)
        text += f". The gate raised an alarm in {alarms} of {len(records)} rounds"
    if summary.get("deployed"):
        text += _most_rejected(records)
    return text + "."


def _most_rejected(records: Sequence[Record]) -> str:
    turns = (client for record in records for client in record["clients"])
    rejections = Counter(turn["client"] for turn in turns if turn["status"] == "rejected")
    named = ", ".join(f"{site} ({count})" for site, count in rejections.most_common(3))
    return f". Rejected in the most rounds: {named}" if named else ""


def comparison_headline(comparison: Comparison) -> list[str]:
    """One sentence or two for each scenario."""
    sentences = []
    for groups in comparison.scenarios:
        verdict = _verdict(comparison, groups)
        label = scenario_label(comparison, groups[0])
        sentences.append(f"With {label}: {verdict}" if label else verdict[0].upper() + verdict[1:])
    if unfinished := sum(not run.completed for run in comparison.runs):
        sentences.append(f"{unfinished} of {len(comparison.runs)} runs did not finish.")
    codes = {run.summary.get("versions", {}).get("code") for run in comparison.runs} - {None}
    if len(codes) > 1:
        sentences.append(
            f"These runs were made by {len(codes)} versions of fedthorn, in which a defense may "
            "differ. To repeat them all with this one, choose a new --out."
        )
    return sentences


def scenario_label(comparison: Comparison, group: Group) -> str:
    keys = (key for key in comparison.keys if key not in ("defense", "gate", "on-alarm"))
    return ", ".join(f"{key}={group.settings[key]}" for key in keys)


def _starts_late(config: Config) -> bool:
    return Spec.parse(config.attack).options.get("start", 1) not in (1, None)


def _mean(group: Group, figure: str) -> float:
    return group.mean(figure) or 0.0


def _verdict(comparison: Comparison, groups: Sequence[Group]) -> str:
    done = [group for group in groups if group.values("accuracy")]
    if not done:
        return "no run finished."
    control = next((group for group in done if group.config == control_of(group.config)), None)
    defended = [group for group in done if group is not control]
    if done[0].values("attack_success"):
        return _backdoor_verdict(control, defended)
    best = max(done, key=lambda group: _mean(group, "accuracy"))
    text = f"the best accuracy was {_mean(best, 'accuracy'):.1%}, by {protection(best.config)}."
    if not done[0].runs[0].summary.get("attackers"):
        return text
    clean = _unattacked(comparison, done[0])
    if not control or not clean:
        return f"{text} To see whether the attack does harm, add defense=fedavg and attack=none."
    loss = _mean(clean, "accuracy") - _mean(control, "accuracy")
    if loss < REAL_ACCURACY_LOSS:
        return f"the attack failed even on FedAvg, costing it under 2 points, {SHOWS_NOTHING}."
    return f"the attack cost FedAvg {100 * loss:.1f} points of accuracy; {text}"


def _unattacked(comparison: Comparison, group: Group) -> Group | None:
    wanted = control_of(group.config).to_dict() | {"attack": "none"}
    keys = set(comparison.keys) - {"malicious-fraction", "poison-rate"} | {"attack", "defense"}
    matches = (g for g in comparison.groups if all(g.settings[k] == wanted[k] for k in keys))
    return next((match for match in matches if match.values("accuracy")), None)


def _backdoor_verdict(control: Group | None, defended: Sequence[Group]) -> str:
    if control is None:
        return f"the FedAvg control did not finish, {SHOWS_NOTHING}."
    late = _starts_late(control.config)
    figure, when = ("attack_success_peak", " at its peak") if late else ("attack_success", "")
    success = _mean(control, figure)
    if success < WORKING_BACKDOOR:
        failed = f"the attack failed even on FedAvg ({success:.1%} success{when})"
        # An attack that is shaped against a defense can work there, and not on the plain mean.
        beaten = [
            f"{protection(group.config)} ({_mean(group, figure):.1%})"
            for group in defended
            if _mean(group, figure) >= WORKING_BACKDOOR
        ]
        if beaten:
            return f"{failed}, but it got through {', '.join(beaten)}."
        return f"{failed}, {SHOWS_NOTHING}."
    text = f"the backdoor worked on {success:.1%} of triggered inputs{when} under FedAvg."
    if not defended:
        return text
    best = max(defended, key=lambda group: _mean(group, "accuracy") - _mean(group, figure))
    name, left = protection(best.config), _mean(best, figure)
    if len(defended) > 1:
        name = f"The best of {len(defended)} defenses, {name},"
    outcome = "held it to" if left < WORKING_BACKDOOR else "did not stop it:"
    return (
        f"{text} {name} {outcome} {left:.1%}, with {_mean(best, 'accuracy'):.1%} accuracy "
        f"against FedAvg's {_mean(control, 'accuracy'):.1%}."
    )
