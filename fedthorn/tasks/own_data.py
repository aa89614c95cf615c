"""A deployed site's own data, under the label list that the federation agreed on."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fedthorn.config.schema import Config
from fedthorn.config.site import Site
from fedthorn.errors import InputError
from fedthorn.strategies.numerics.seeds import stream
from fedthorn.tasks import folders, labels, texts
from fedthorn.tasks.catalog import is_text
from fedthorn.tasks.data import Data, Split, hold_out
from fedthorn.tasks.examples import Examples, Source
from fedthorn.tasks.pretrained import tokenised


class UnusableDataError(InputError):
    """The site's data does not suit the run. The message gives nothing of the data away."""


def own_labels(site: Site) -> tuple[str, ...]:
    path = Path(site.data)
    if not path.exists():
        raise InputError(f"The data {path} does not exist.")
    if path.is_dir():
        train, test = folders.list_images(path)
        return labels.in_order(label for label, _ in train + test)
    return _table(site).classes


def own_data(
    config: Config, site: Site, classes: Sequence[str], shape: Sequence[int], *, evaluates: bool
) -> Data:
    """One client's share. If the site `evaluates` the model, a test set is held out of it."""
    if Path(site.data).is_dir() == is_text(config.dataset):
        raise UnusableDataError(f"the run needs {'text' if is_text(config.dataset) else 'images'}")
    if is_text(config.dataset):
        source = _table(site)
        inputs = tokenised(source.inputs, config.model, config.max_tokens)
    else:
        source = folders.load(Path(site.data), size=shape[-1], channels=shape[0])
        inputs = source.inputs
    agreed = {labels.tidy(label): number for number, label in enumerate(classes)}
    if strangers := set(source.classes) - agreed.keys():
        raise UnusableDataError(f"{len(strangers)} of this site's labels are not in the run's list")
    numbers = np.array([agreed[label] for label in source.classes])[source.labels]

    train, test = np.split(np.arange(len(numbers)), [len(numbers) - source.test_rows])
    if evaluates and not source.test_rows:
        train, test = hold_out(source, config.test_fraction, stream(config.seed, "test split"))
    train = stream(config.seed, "shuffle").permutation(train)[: config.samples_per_client or None]
    test = stream(config.seed, "test cap").permutation(test)[: config.test_samples or None]
    rows = Split(train, test, root=train[:0])
    return Data(config, Examples(inputs, numbers), tuple(classes), rows, only_share=train)


def _table(site: Site) -> Source:
    return texts.load_part(Path(site.data), site.text_column, site.label_column)
