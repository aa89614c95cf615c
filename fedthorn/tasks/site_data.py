"""A deployed site's own data, under the label list that the federation agreed on."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedthorn.config.schema import Config
from fedthorn.config.site import Site
from fedthorn.config.specs import listed_names
from fedthorn.data.examples import Examples
from fedthorn.data.targets import labels
from fedthorn.data.targets.catalog import TARGETS, target_of
from fedthorn.errors import InputError, UnusableDataError
from fedthorn.tasks.catalog import task_of
from fedthorn.tasks.federated_data import Data, column_settings, splitter
from fedthorn.tasks.task import Task


def site_for(site: Site, target: str) -> Site:
    """The site with a run's `target`, unless it has named another for its data."""
    if site.target == "auto":
        return Site.checked(site.to_dict() | {"target": target})
    if target not in TARGETS or TARGETS[target].name != site.target:
        raise UnusableDataError(f"this site has target={site.target}, and the run does not")
    return site


def site_alone(site: Site) -> Site:
    """Before a run has named a target, a list in its `label-column` does."""
    if site.target == "auto" and len(listed_names(site.label_column)) > 1:
        try:
            site_labels(site)  # one column's name may hold a comma
        except InputError:
            return site_for(site, "labels")
    return site


def site_labels(site: Site) -> tuple[str, ...]:
    own = _task_at(site).sites.labels(site)
    labels.check_shareable(site.data, own)
    return own


def site_facts(site: Site, dropped: Sequence[str] = ()) -> dict[str, str]:
    """For the server to pass to `SiteAgreement.agree`."""
    return dict(_task_at(site).sites.facts(site, dropped))


def site_notes(site: Site) -> Sequence[str]:
    return _task_at(site).sites.notes(site)


def prepare_site(
    config: Config,
    site: Site,
    classes: Sequence[str],
    shape: Sequence[int],
    *,
    evaluates: bool,
    skips_untold: bool = False,
) -> Data:
    """One client's share. If the site `evaluates` the model, a test set is held out of it.

    If it `skips_untold`, rows whose labels were too rare to tell the server are left out.
    """
    site = site_for(site, config.target)
    if (task := task_of(config)).name != _task_at(site).name:
        raise UnusableDataError(f"the run needs {task.name}")
    raw = task.reader.load_site(site, tuple(shape))
    inputs = task.reader.encode(raw).inputs
    labels.check_shareable(site.data, raw.classes)
    agreed = labels.among(raw.classes, classes)
    if (strangers := set(raw.classes) - agreed.keys()) and agreed and skips_untold:
        strangers &= set(map(labels.tidy, task.sites.labels(site)))
    if strangers:
        raise UnusableDataError(f"{len(strangers)} of this site's labels are not in the run's list")
    places = np.array([agreed.get(label, -1) for label in raw.classes], np.int64)
    values, is_usable = target_of(site).renumbered(
        task.target.encode(raw.labels), places, len(classes), at_site=skips_untold
    )

    rows = splitter(config, raw).for_site(site.group_column, evaluates=evaluates)
    train, test = (part[is_usable[part]] for part in (rows.train, rows.test))
    rows = replace(rows, train=train, test=test)
    return Data(config, Examples(inputs, values), tuple(classes), rows, only_share=rows.train)


def _task_at(site: Site) -> Task:
    path = Path(site.data).absolute()
    if not path.exists():
        raise InputError(f"The data {path} does not exist.")
    return task_of(Config.checked({"dataset": str(path), **column_settings(site)}))
