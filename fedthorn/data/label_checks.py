"""Having a target check the labels of a user's own data, for a run or at a site."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fedthorn.config.schema import Config
from fedthorn.config.site import Site
from fedthorn.data import personal
from fedthorn.data.examples import RawData
from fedthorn.data.targets import checks, labels
from fedthorn.data.targets.target import Labelled, Target


def told_by_site(site: Site, target: Target[Any], found: Labelled) -> labels.Labels:
    """What a site may say of its labels, once they are checked."""
    if site.labels_as_written:
        return target.told(found)
    target.checked("", found)
    if not target.has_classes:
        return target.told(found)
    if checks.are_names(uses := labels.Numbered(*found[:3]).uses()):
        raise checks.not_classes("", checks.PEOPLE)
    written = zip(found.spellings, uses.values(), strict=True)
    return tuple(label for label, rows in written if rows >= personal.FEWEST)


def untold_note(count: int) -> list[str]:
    note = (
        f"{count} label(s) are too rare to tell the server. Their rows are left out, unless "
        f"another site names them. {labels.AS_WRITTEN}"
    )
    return [note] if count else []


def checked(config: Config, target: Target[Any], raw: RawData) -> RawData:
    """The user's own data once its target has checked the labels."""
    if config.labels_as_written or not Path(where := config.dataset).is_absolute():
        return raw
    found = target.checked(where, labelled(raw))
    return replace(raw, labels=found.values, classes=found.names, spellings=found.spellings)


def labelled(raw: RawData) -> Labelled:
    return Labelled(raw.labels, raw.classes, raw.spellings, np.ones(len(raw.labels), bool))
