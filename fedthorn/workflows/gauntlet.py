"""Planning the gauntlet's runs from the suite and the user's settings, and training them."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path

from fedthorn.attacks import make_attack
from fedthorn.attacks.backdoor import Backdoor
from fedthorn.attacks.roles import coalition, learns_trigger, unarmed
from fedthorn.attacks.scenarios import check_probe, probe_of, trigger_spec
from fedthorn.config.schema import Config
from fedthorn.config.settings import DRAWS, without_auto
from fedthorn.config.specs import Spec
from fedthorn.data.edge_cases import rarity_of
from fedthorn.data.partitions import Shifted, make_partition
from fedthorn.data.targets.target import Scored
from fedthorn.errors import InputError, printable
from fedthorn.launch.plan import MAX_RUNS, Plan, combinations, make_plan
from fedthorn.launch.preflight import preflight
from fedthorn.launch.resolve import resolve
from fedthorn.reporting.comparison import UNPROTECTED, check_usable
from fedthorn.reporting.gauntlet import GAUNTLET, CaseRuns, Index
from fedthorn.reporting.report import write_report
from fedthorn.reporting.run_sentences import protection
from fedthorn.runs.files import exclusively
from fedthorn.runs.folder import RunFolder, fresh_path
from fedthorn.runs.formats import DamagedError
from fedthorn.tasks.catalog import aim_of, task_of
from fedthorn.tasks.federated_data import prepare, split_rows
from fedthorn.workflows import draws, suite
from fedthorn.workflows.suite import Case
from fedthorn.workflows.training import Display, train_plan

Settings = Mapping[str, object]

_OWN_ATTACK = ("attack", "trigger")
_FEDERATION = ("clients", "partition", "fraction-train", "samples-per-client", "rounds")
_FEWEST_EXAMPLES = 16
_RUNS_OF_A_DRAW = 4


@dataclass(frozen=True)
class _Trial:
    """A cell before its runs have names."""

    cell: CaseRuns
    fedavg: Config
    never_attacked: Config
    defended: dict[str, Config] = field(default_factory=dict)


def train_gauntlet(
    arguments: Sequence[str], out: Path | None, display: Display, cases: Sequence[Case] = ()
) -> Path:
    if out:
        check_usable(out)
    plan, index = plan_gauntlet(combinations(arguments), out, cases)
    if index.suite not in (suite.NAME, draws.NAME):
        display.say(f"Going on with the suite {index.suite}. For {suite.NAME}, choose a new --out.")
    out = out or fresh_path("gauntlet")
    with exclusively(out, name=".gauntlet.lock"):
        if not (out / GAUNTLET).exists():
            index.write(out)  # so that even a gauntlet that is killed has a report
        try:
            train_plan(plan, out, "gauntlet", display)
        except KeyboardInterrupt:
            index.write(out)
            raise
        _with_unaided_success(index, plan, out).write(out)
        write_report(out)
    return out


def plan_gauntlet(
    varied: Sequence[Settings], out: Path | None, cases: Sequence[Case] = ()
) -> tuple[Plan, Index]:
    """An attack or trigger that the user names joins the suite, in the user's own federation.

    The suite is the latest, or the one that the gauntlet in `out` began with. `draws` take its
    place, and keep whatever the user names.
    """
    count = _count_of_draws(_shared_settings(varied))
    name = _suite_in(out, is_drawn=bool(count))
    varied = [{key: value for key, value in given.items() if key != DRAWS} for given in varied]
    shared = _shared_settings(varied)
    named = _distinct(varied, _OWN_ATTACK)
    seeds = _distinct(varied, ("seed",))
    # A mistake in the user's settings is an error. A case that they rule out is only left out.
    for given in varied:
        resolve(given)
    defenses = {
        protection(resolve({**shared, **seeds[0], **one}).to_dict()): one
        for one in _distinct(varied, UNPROTECTED)
    }
    base = resolve({**shared, **seeds[0], **UNPROTECTED})
    preflight(base)
    if count:
        wanted = _drawn(count, shared, named, seeds)
    else:
        wanted = _listed(cases or suite.SUITES[name], shared, named, seeds, base)
    trials, left_out = dict[Config, _Trial](), dict[str, str]()
    for settings, which in wanted:
        try:
            trial = _trial(settings, defenses, base, which, names_classes=bool(count))
            trials.setdefault(trial.fedavg, trial)
        except InputError as error:
            left_out[_case_label(settings, base) + which * bool(count)] = str(error)
    if not trials:
        raise InputError(f"No case of the gauntlet can run. {' '.join(left_out.values())}")
    plan, cells = _plan_runs(list(trials.values()), out)
    return plan, Index(name, list(defenses), cells, left_out, _shown_settings(base))


def _listed(
    cases: Sequence[Case],
    shared: Settings,
    named: Sequence[Settings],
    seeds: Sequence[Settings],
    base: Config,
) -> Iterator[tuple[Settings, str]]:
    """Each case's settings, and the end of its name."""
    own = ({**shared, "attack": "cba", **one} for one in named if one)
    fitting = (_settings(case, shared, base) for case in cases if _fits(case, base))
    for settings, seed in product([*own, *fitting], seeds):
        yield {**settings, **seed}, _seed_label(seed, seeds)


def _drawn(
    count: int, shared: Settings, named: Sequence[Settings], seeds: Sequence[Settings]
) -> Iterator[tuple[Settings, str]]:
    """Likewise. Each drawn federation is tried with its attack, and without."""
    for number, one, seed in product(range(1, count + 1), named, seeds):
        settings = draws.draw(number, {**shared, **without_auto({**one, **seed})})
        for case in (settings, {**settings, "attack": "none"}):
            yield case, f", draw {number}{_seed_label(seed, seeds)}"


def _seed_label(seed: Settings, seeds: Sequence[Settings]) -> str:
    return f", seed {seed['seed']}" if len(seeds) > 1 else ""


def _count_of_draws(shared: Settings) -> int:
    if DRAWS not in shared:
        return 0
    most, text = MAX_RUNS // _RUNS_OF_A_DRAW, str(shared[DRAWS])
    if text not in map(str, range(1, most + 1)):
        raise InputError(
            f"Bad value {DRAWS}={printable(text)}: it should be a whole number from 1 to {most}."
        )
    return int(text)


def _with_unaided_success(index: Index, plan: Plan, out: Path) -> Index:
    """Try each trigger on the final model of its never-attacked run, which many cells share.

    A learned trigger has a never-attacked run of its own, in which it is learned and measured.
    """
    configs = {run.name: run.config for run in plan.runs}

    def measured(cell: CaseRuns) -> CaseRuns:
        clean = RunFolder(out / cell.never_attacked)
        if not cell.probes or not clean.is_complete(configs[cell.never_attacked]):
            return cell
        if learns_trigger(configs[cell.never_attacked]):
            return replace(cell, unaided=clean.summary()["attack_success_last5"])
        from fedthorn.models.evaluation import Evaluator
        from fedthorn.tasks.learners import make_learner

        config = configs[cell.fedavg]
        data = prepare(config)
        learner = make_learner(configs[cell.never_attacked], data)
        learner.load(clean.model())
        evaluator = Evaluator(learner, data.test, probe_of(config, data), config.source_class)
        return replace(cell, unaided=evaluator.measure()["attack_success"])

    return replace(index, cells=list(map(measured, index.cells)))


def _suite_in(out: Path | None, *, is_drawn: bool) -> str:
    name = latest = draws.NAME if is_drawn else suite.NAME
    with suppress(DamagedError):  # it is written anew when the runs have ended
        if out and (out / GAUNTLET).is_file():
            name = Index.read(out).suite
    if is_drawn and name != latest:
        raise InputError(f"{out} holds the suite {printable(name)}. Choose another --out.")
    if not is_drawn and name == draws.NAME:
        raise InputError(f"{out} holds draws. Give {DRAWS}=N again, or choose another --out.")
    return name if name in suite.SUITES else latest


def _shared_settings(varied: Sequence[Settings]) -> Settings:
    free = (*UNPROTECTED, *_OWN_ATTACK, "seed")
    shared = {key: value for key, value in varied[0].items() if key not in free}
    for key, value in shared.items():
        if any(given[key] != value for given in varied):
            raise InputError(
                f"'{key}' has several values. In a gauntlet only {', '.join(free)} may."
            )
    return without_auto(shared)


def _distinct(varied: Sequence[Settings], keys: Collection[str]) -> list[Settings]:
    chosen = ({key: given[key] for key in keys if key in given} for given in varied)
    return list({repr(one): one for one in chosen}.values())


def _fitting_triggers(case: Case, base: Config) -> Iterator[str]:
    return (spec for spec in case.triggers if Spec.parse(spec).name in task_of(base).triggers)


def _fits(case: Case, base: Config) -> bool:
    task, is_shifted = task_of(base), isinstance(make_partition(case.partition), Shifted)
    if case.needs_classes and not task.target.has_classes:
        return False
    if case.needs_scores and not isinstance(task.target, Scored):
        return False
    return (not case.triggers or any(_fitting_triggers(case, base))) and (
        task.can_shift or not is_shifted
    )


def _settings(case: Case, shared: Settings, base: Config) -> Settings:
    trigger = next(_fitting_triggers(case, base), "auto")
    settings = {**shared, "attack": case.attack, "trigger": trigger}
    if case.sites is None:
        fraction = base.malicious_fraction or Config().malicious_fraction
        return {**settings, "malicious-fraction": fraction, **case.settings}
    limit = base.samples_per_client or round(case.largest * suite.ROWS)
    if case.scarce:
        rows = min(suite.ROWS, len(split_rows(base).train))
        limit = max(_FEWEST_EXAMPLES, round(case.largest * rows))
    return {
        "rounds": min(base.rounds, suite.ROUNDS),
        **settings,
        "clients": case.sites,
        "fraction-train": 1.0,
        "partition": case.partition,
        "samples-per-client": limit,
        "malicious-fraction": case.attackers / case.sites,
        **case.settings,
    }


def _trial(
    settings: Settings,
    defenses: Mapping[str, Settings],
    base: Config,
    which: str,
    *,
    names_classes: bool,
) -> _Trial:
    config = resolve({**settings, **UNPROTECTED})
    if not coalition(config):
        config = _never_attacked(config, keep_trigger=False)
    data = prepare(config)
    if config.clients > len(data.rows.train):
        raise InputError(f"{config.clients} sites cannot share {len(data.rows.train)} examples.")
    check_probe(config, data)
    cell = CaseRuns(
        attack=_attack_label(config, data.classes, names_aim=names_classes),
        federation=_federation_label(config, base) + which,
        probes=len(probe_of(config, data) or ()),
        unarmed=len(unarmed(config, data)),
    )
    trial = _Trial(cell, config, _never_attacked(config, keep_trigger=True))
    for name, protecting in defenses.items():
        try:
            unprotected = {k: v for k, v in config.to_dict().items() if k not in UNPROTECTED}
            trial.defended[name] = resolve({**unprotected, **protecting})
        except InputError as error:
            cell.refused[name] = str(error)
    return trial


def _never_attacked(config: Config, *, keep_trigger: bool) -> Config:
    """Whatever makes no difference without an attack is reset, so that cells can share the run."""
    unused = ["attack", "malicious-fraction", "poison-rate"]
    if keep_trigger and learns_trigger(config):
        unused.remove("malicious-fraction")
    elif not (keep_trigger and rarity_of(config.trigger)):
        unused += ["trigger", "source-class", "target-class", "target-value"]
    return resolve({key: value for key, value in config.to_dict().items() if key not in unused})


def _plan_runs(trials: Sequence[_Trial], out: Path | None) -> tuple[Plan, list[CaseRuns]]:
    labels = dict[Config, str]()
    for trial in trials:
        where = trial.cell.federation
        clean = trial.never_attacked
        labels.setdefault(clean, f"fedavg, no attack, {clean.clients} sites, {clean.partition}")
        for name, config in {"fedavg": trial.fedavg, **trial.defended}.items():
            labels.setdefault(config, f"{name}, {trial.cell.attack or 'no attack'}, {where}")
    plan = make_plan([config.to_dict() for config in labels], out, with_controls=False)
    names = {run.config: run.name for run in plan.runs}
    if names.keys() != labels.keys():
        raise InputError(f"{out} holds a comparison from an older fedthorn. Choose another --out.")
    cells = [
        replace(
            trial.cell,
            fedavg=names[trial.fedavg],
            never_attacked=names[trial.never_attacked],
            runs={name: names[config] for name, config in trial.defended.items()},
        )
        for trial in trials
    ]
    runs = tuple(replace(run, label=labels[run.config]) for run in plan.runs)
    return replace(plan, runs=runs), cells


def _attack_label(config: Config, classes: Sequence[str], *, names_aim: bool) -> str:
    if not coalition(config):
        return ""
    label, target = config.attack, task_of(config).target
    if is_backdoor := isinstance(make_attack(config.attack), Backdoor):
        label += f" with {trigger_spec(config)}"
    from_all = config.source_class == "all" and "source-class" in target.aim_keys
    if from_all or (is_backdoor and names_aim and isinstance(target, Scored)):
        label += f", {aim_of(config).title(classes)}"
    return label


def _federation_label(config: Config, base: Config) -> str:
    attackers = f"{count} of " if (count := len(coalition(config))) else ""
    partition = "" if config.partition == "iid" else f", {config.partition}"
    own = "your " * all(config.to_dict()[key] == base.to_dict()[key] for key in _FEDERATION)
    return f"{attackers}{own}{config.clients} sites{partition}"


def _case_label(settings: Settings, base: Config) -> str:
    """The name of a case that cannot be resolved."""
    named = base.to_dict() | dict(settings)
    return " ".join(f"{key}={named[key]}" for key in (*_OWN_ATTACK, "clients", "partition"))


def _shown_settings(base: Config) -> dict[str, object]:
    return {k: v for k, v in base.to_dict().items() if k not in (*UNPROTECTED, *_OWN_ATTACK)}
