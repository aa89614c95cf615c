"""What a comparison shows, in plain words. Whether an attack worked is judged seed by seed."""

from collections.abc import Collection, Sequence
from statistics import fmean

from fedthorn.reporting.cautions import listed, lost_classes
from fedthorn.reporting.comparison import (
    QUALITY,
    WORKING_BACKDOOR,
    Comparison,
    Group,
    Run,
    deciding_figure,
)
from fedthorn.reporting.quality import only_guesses
from fedthorn.reporting.ranking import REAL_ACCURACY_LOSS, Ranking, capitalized
from fedthorn.reporting.run_sentences import KNOWLEDGE, protection
from fedthorn.runs.figures import FIGURE_NAMES, headline, shown
from fedthorn.runs.opinions import why_unchecked

SHOWS_NOTHING = "so this shows nothing about the defenses"
PEAK = "attack_success_peak"


def comparison_headline(comparison: Comparison) -> list[str]:
    """A few sentences for each scenario, then whatever limits the trust in them."""
    sentences = _describe_best(Ranking.of(comparison))
    for groups in comparison.scenarios:
        verdict = _verdict(comparison, groups)
        label = comparison.label(groups[0])
        sentences.append(f"With {label}: {verdict}" if label else capitalized(verdict))
    return sentences + _cautions(comparison)


def _describe_best(ranking: Ranking) -> list[str]:
    ranked = [row for row in ranking.rows if row.is_complete]
    if len(ranked) < 3 or sum(column.proves for column in ranking.columns) < 2:
        return []
    best, cost = ranked[0], ranked[0].honest_loss
    among = f"Of {len(ranked)} defenses against {len(ranking.columns)} attacks"
    if (best.harm or 0) >= WORKING_BACKDOOR:
        return [f"{among}, none stopped them all: the mildest worst case is {best.harm:.1%}."]
    equals = sum(ranking.rank(row) == 1 for row in ranked) - 1
    has = f"and {equals} more have" if equals else "has"
    where = f" ({case})" if (case := ranking.worst_case(best)) else ""
    points = f"points of {ranking.figure_name}"
    honest = "" if cost is None else f" Its honest cost is {100 * cost:z.1f} {points}."
    harm = f"a harm of {best.harm:z.1%}{where}"
    return [f"{among}, {best.defense} {has} the mildest worst case: {harm}.{honest}"]


def _unequal_knowledge(runs: Sequence[Run]) -> list[str]:
    users: dict[str, dict[str, None]] = {}
    for run in runs:
        if not run.is_control:
            used = run.summary.get("knowledge") or "none"
            users.setdefault(used, {})[protection(run.settings)] = None
    parts = (f"{listed(list(names))} used {KNOWLEDGE[used]}" for used, names in users.items())
    return [f"The defenses are not on equal terms: {'; '.join(parts)}."] if len(users) > 1 else []


def _cautions(comparison: Comparison) -> list[str]:
    done, sentences = [run for run in comparison.runs if run.completed], []
    if unfinished := len(comparison.without_result):
        sentences.append(f"{unfinished} of {len(comparison.runs)} runs did not finish.")

    def name_runs(runs: Sequence[Run]) -> str:
        names = (" ".join(f"{k}={run.settings[k]}" for k in comparison.varied) for run in runs)
        return listed([f"({name})" for name in names])

    if diverged := comparison.diverged_runs:
        sentences.append(
            f"In {len(diverged)} of {len(comparison.runs)} runs, training diverged under attack, "
            f"which counts as losing all {comparison.figure_name}: {name_runs(diverged)}."
        )
    problems = {
        "the model is at or near chance, so it has not learned the task": [
            run for run in done if only_guesses(run.summary)
        ],
        "a class is being lost": [run for run in done if lost_classes(run.summary, run.records)],
        "some attackers held no examples of the source class, so they had nothing to poison": [
            run for run in done if run.summary.get("unarmed_attackers")
        ],
    }
    for run in done:
        if (unchecked := why_unchecked(run.summary)) and unchecked.is_unexpected:
            problems.setdefault("the second opinion failed, as its report says", []).append(run)
        elif not unchecked and not run.summary["second_opinion"]["trusted"]:
            problem = "the second opinion rests on examples that a client may have tampered with"
            problems.setdefault(problem, []).append(run)
    for problem, runs in problems.items():
        if len(runs) == len(done) > 0:
            sentences.append(f"In every finished run, {problem}.")
        elif runs:
            sentences.append(
                f"In {len(runs)} of {len(done)} finished runs, {problem}: {name_runs(runs)}."
            )
    sentences += _unequal_knowledge(done)
    codes = {run.summary.get("versions", {}).get("code") for run in comparison.runs} - {None}
    if len(codes) > 1:
        sentences.append(
            f"These runs were made by {len(codes)} versions of fedthorn, in which a defense may "
            "differ. To repeat them all with this one, choose a new --out."
        )
    return sentences


def _mean(group: Group, figure: str, seeds: Collection[int]) -> float:
    return fmean(group.by_seed(figure)[seed] for seed in seeds)


def _figure(group: Group) -> str:
    return next(filter(None, (headline(run.summary) for run in group.runs)))


def _figure_name(group: Group) -> str:
    return FIGURE_NAMES[_figure(group)]


def _shown_quality(group: Group, seeds: Collection[int]) -> str:
    return shown(key := _figure(group), _mean(group, key, seeds))


def _name(group: Group) -> str:
    return protection(group.settings)


def _seeds(seeds: Collection[int]) -> str:
    return f"seed{'s' * (len(seeds) > 1)} {listed(sorted(seeds))}"


def _finished_on(seeds: Collection[int], groups: Sequence[Group]) -> list[Group]:
    """A defense that lacks one of the seeds would be ranked on an easier or a harder task."""
    return [group for group in groups if set(seeds) <= group.by_seed(QUALITY).keys()]


def _verdict(comparison: Comparison, groups: Sequence[Group]) -> str:
    done = [group for group in groups if group.values(QUALITY)]
    if not done:
        return "no run finished."
    control = next((group for group in done if group.is_control), None)
    if not any(run.summary.get("attackers") for run in done[0].runs):
        return _best_accuracy(done, _most_seeds(done))
    clean = comparison.unattacked(done[0])
    if done[0].values("attack_success"):
        text = _backdoor_verdict(control, [group for group in done if group is not control])
        return text + _describe_lifespan(control) + _describe_trigger_alone(control, clean)
    unprotected = next((group for group in groups if group.is_control), None)
    before, after = (group.accuracies() if group else {} for group in (clean, unprotected))
    losses = {seed: before[seed] - after[seed] for seed in before.keys() & after.keys()}
    if not losses:
        advice = "To see whether the attack does harm, add defense=fedavg and attack=none."
        return f"{_best_accuracy(done, _most_seeds(done))} {advice}"
    worked = [seed for seed, loss in losses.items() if loss >= REAL_ACCURACY_LOSS]
    if not worked:
        return f"the attack failed even on FedAvg, costing it under 2 points, {SHOWS_NOTHING}."
    cost = f"the attack cost FedAvg {100 * fmean(map(losses.__getitem__, worked)):.1f} points"
    cost += f" of {_figure_name(done[0])}{_count_seeds(worked, losses)}"
    text = f"{cost}; {_best_accuracy(done, worked)}"
    return text + _describe_failed_seeds(worked, losses)


def _most_seeds(groups: Sequence[Group]) -> Collection[int]:
    return max((group.by_seed(QUALITY) for group in groups), key=len)


def _best_accuracy(groups: Sequence[Group], seeds: Collection[int]) -> str:
    if not (finished := _finished_on(seeds, groups)):
        return "no defense finished on all of those seeds."
    best = max(finished, key=lambda group: _mean(group, QUALITY, seeds))
    return f"the best {_figure_name(best)} was {_shown_quality(best, seeds)}, by {_name(best)}."


def _describe_trigger_alone(control: Group | None, clean: Group | None) -> str:
    """A learned trigger is partly an adversarial example, which no defense can stop."""
    if not (control and control.runs[0].summary.get("learned_trigger")):
        return ""
    if not clean or clean.config.trigger != control.config.trigger:
        return " To see what this learned trigger does with honest updates, add attack=none."
    unaided = fmean(clean.values("attack_success"))
    return f" With honest updates, the learned trigger alone reached {unaided:.1%} under FedAvg."


def _describe_checked(groups: Sequence[Group], seeds: Collection[int]) -> str:
    parts = [
        f"{_mean(group, 'checked_attack_success', seeds):.1%} under "
        + ("FedAvg" if group.is_control else _name(group))
        for group in groups
        if set(seeds) <= group.by_seed("checked_attack_success").keys()
    ]
    return f" With the second opinion, it worked on {' and '.join(parts)}." if parts else ""


def _describe_lifespan(control: Group | None) -> str:
    if not (control and any(control.values("lifespan"))):
        return ""
    return f" Under FedAvg it outlived the attack by {control.shown('lifespan')} rounds."


def _count_seeds(worked: Collection[int], tried: Collection[int]) -> str:
    return f" on {len(worked)} of {len(tried)} seeds" if len(worked) < len(tried) else ""


def _describe_failed_seeds(worked: Collection[int], tried: Collection[int]) -> str:
    if failed := set(tried) - set(worked):
        return f" The attack did not work on FedAvg with {_seeds(failed)}, which the ranking omits."
    return ""


def _backdoor_verdict(control: Group | None, defended: Sequence[Group]) -> str:
    if control is None:
        return f"the FedAvg control did not finish, {SHOWS_NOTHING}."
    figure = deciding_figure(control.config)
    tried = control.by_seed(figure)
    worked = [seed for seed, success in tried.items() if success >= WORKING_BACKDOOR]

    def success(group: Group, seeds: Collection[int], noun: str = "") -> str:
        final, peak = (_mean(group, key, seeds) for key in ("attack_success", PEAK))
        if figure == PEAK:
            return f"{peak:.1%}{noun} at its peak ({final:.1%} at the end)"
        if figure != "attack_success":
            at_stop = _mean(group, figure, seeds)
            return f"{at_stop:.1%}{noun} when the attack stopped ({final:.1%} at the end)"
        return f"{final:.1%}{noun} ({peak:.1%} at its peak)"

    def breaches(group: Group, seeds: Collection[int]) -> dict[int, float]:
        found = group.by_seed(figure).items()
        return {s: value for s, value in found if s in seeds and value >= WORKING_BACKDOOR}

    # An attack that is shaped against a defense can work there, and not on the plain mean.
    beaten = ", ".join(
        f"{_name(group)} ({fmean(found.values()):.1%}"
        + (f" on {_seeds(found)})" if len(tried) > 1 else ")")
        for group in defended
        if (found := breaches(group, tried.keys() - worked))
    )
    if not worked:
        failed = f"the attack failed even on FedAvg, with {success(control, tried, ' success')}"
        return (
            f"{failed}, but it got through {beaten}." if beaten else f"{failed}, {SHOWS_NOTHING}."
        )
    text = f"the backdoor worked on {success(control, worked, ' of triggered inputs')} under FedAvg"
    text += f"{_count_seeds(worked, tried)}."
    compared = [control]
    if ranked := _finished_on(worked, defended):
        best = max(ranked, key=lambda g: _mean(g, QUALITY, worked) - _mean(g, figure, worked))
        name, through = _name(best), breaches(best, worked)
        if len(ranked) > 1:
            name = f"The best of {len(ranked)} defenses, {name},"
        outcome = (
            f"did not stop it on {_seeds(through)}, for a mean of" if through else "held it to"
        )
        if len(through) == len(worked):
            outcome = "did not stop it:"
        text += (
            f" {name} {outcome} {success(best, worked)}, with {_shown_quality(best, worked)} "
            f"{_figure_name(best)} against FedAvg's {_shown_quality(control, worked)}."
        )
        compared.append(best)
    return (
        text
        + _describe_checked(compared, worked)
        + _describe_failed_seeds(worked, tried)
        + (f" There it got through {beaten}." if beaten else "")
    )
