import json

import numpy as np
import pytest
import safetensors.numpy
import torch
from sklearn.datasets import load_breast_cancer, load_digits
from sklearn.ensemble import RandomForestClassifier
from sklearn.metrics import roc_auc_score
from threadpoolctl import threadpool_limits
from torch import nn

from fedthorn.detectors.second_opinion.check import checked_answers
from fedthorn.detectors.second_opinion.features import Columns, Edges, Embeddings
from fedthorn.detectors.second_opinion.folds import fold_numbers
from fedthorn.detectors.second_opinion.trusted import TrustedModel, fit_trusted
from fedthorn.errors import InputError

KINDS = ["table", "images", "embeddings"]


def examples(kind):
    inputs, labels = (load_breast_cancer if kind == "table" else load_digits)(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(labels))
    inputs, labels = inputs[order].astype(np.float32), labels[order]
    if kind == "table":
        inputs[:, 0] = inputs[:, 0] // 5
        inputs[::7, 1] = np.nan
    elif kind == "images":
        inputs = (inputs * 15).astype(np.uint8).reshape(-1, 1, 8, 8)
    return inputs, labels


def fitted(kind, inputs, labels):
    if kind == "embeddings":
        model, trial = fit_trusted(Embeddings(), np.logaddexp(0, inputs), labels, 10)
        model.encoder = nn.Softplus()
        return model, trial
    features = Columns.of(inputs, [0]) if kind == "table" else Edges.of(inputs)
    return fit_trusted(features, inputs, labels, labels.max() + 1)


@pytest.fixture(scope="module", params=KINDS)
def case(request):
    inputs, labels = examples(request.param)
    model, trial = fitted(request.param, inputs[:300], labels[:300])
    return request.param, model, trial, torch.tensor(inputs[300:]), labels[300:]


def test_out_of_fold_accuracy_foretells_that_on_new_rows(case):
    _, model, trial, inputs, labels = case
    accuracy = (model(inputs).argmax(dim=1).numpy() == labels).mean()
    assert accuracy > 0.92
    assert trial.accuracy == pytest.approx(accuracy, abs=0.03)
    torch.testing.assert_close(model(inputs[5:6]), model(inputs)[5:6], atol=1e-4, rtol=0)


def test_a_seed_gives_the_same_bytes_on_more_threads(case):
    kind, model, *_ = case
    inputs, labels = examples(kind)
    threads = torch.get_num_threads()
    try:
        torch.set_num_threads(3)
        with threadpool_limits(3):
            again, _ = fitted(kind, inputs[:300], labels[:300])
    finally:
        torch.set_num_threads(threads)
    np.testing.assert_equal(again.stored(), model.stored())


class WithCheck(nn.Module):
    def __init__(self, trusted):
        super().__init__()
        self.trusted = trusted

    def forward(self, inputs):
        trusted = self.trusted(inputs)
        return tuple(checked_answers(-trusted, trusted, torch.full(trusted.shape[1:], 3.0)))


def test_it_is_rebuilt_from_its_files_and_exported_with_the_check(case):
    _, model, _, inputs, _ = case
    arrays, facts = model.stored()
    arrays = safetensors.numpy.load(safetensors.numpy.save(arrays))
    again = TrustedModel.rebuilt(arrays, json.loads(json.dumps(facts)), model.encoder)
    any_batch = [{0: torch.export.Dim.DYNAMIC}]
    program = torch.export.export(WithCheck(again), (inputs[:3],), dynamic_shapes=any_batch)
    for batch in (inputs, inputs[:1]):
        torch.testing.assert_close(program.module()(batch), WithCheck(model)(batch))
    for damaged in ({}, arrays | {"head": arrays["head"] * np.nan}):
        with pytest.raises(InputError, match="damaged"):
            TrustedModel.rebuilt(damaged, facts)


@pytest.mark.parametrize("kind", KINDS)
def test_a_membership_attack_that_reads_a_forest_learns_little(kind):
    """A fifth of the labels are drawn at random, so only memory can tell them."""
    inputs, labels = (each[:560] for each in examples(kind))
    rng = np.random.default_rng(0)
    labels = np.where(rng.random(560) < 0.2, rng.permutation(labels), labels)
    is_member, flat = np.arange(560) < 280, inputs.reshape(560, -1)

    def attack(chances):
        return roc_auc_score(is_member, chances[range(560), labels])

    model, trial = fitted(kind, inputs[is_member], labels[is_member])
    found = attack(model(torch.tensor(inputs)).softmax(dim=1).numpy())
    forest = RandomForestClassifier(20, random_state=0).fit(flat[is_member], labels[is_member])
    assert found < 0.65 < attack(forest.predict_proba(flat))
    assert trial.membership_auc == pytest.approx(found, abs=0.07)


def test_nothing_is_stored_of_a_lone_value_or_of_a_class_with_few_examples():
    inputs, labels = (each[:200] for each in examples("table"))
    labels[:2], inputs[0, 0], inputs[0, 5] = 2, 77, 1e6
    first = fitted("table", inputs, labels)[0].stored()
    inputs[0, 0], inputs[0, 5] = 88, 2e6
    np.testing.assert_equal(fitted("table", inputs, labels)[0].stored(), first)
    assert not first[0]["head"][:-1, 2].any()


def test_an_extreme_column_moves_it_no_further_than_a_large_ordinary_value():
    inputs, labels = examples("table")
    model, _ = fitted("table", inputs[:300], labels[:300])
    benign = torch.tensor(inputs[300:][labels[300:] == 1])
    for column in range(1, inputs.shape[1]):
        scores = []
        for value in (np.nanmean(inputs[:, column]) + 5 * np.nanstd(inputs[:, column]), np.inf):
            stamped = benign.clone()
            stamped[:, column] = float(value)
            scores.append(model(stamped))
        torch.testing.assert_close(*scores, atol=1e-2, rtol=0)
        assert scores[1].argmax(dim=1).float().mean() > 0.5


@pytest.mark.parametrize("shape", [(3, 40, 70), (1, 1, 9), (2, 17, 5)])
def test_images_of_any_shape_and_range(shape):
    labels = np.arange(40) % 2
    images = (
        np.random.default_rng(0).normal(-500, 1, (40, *shape)) + 20 * labels[:, None, None, None]
    )
    model, trial = fit_trusted(Edges.of(images), images, labels, 2)
    assert trial.accuracy > 0.9
    assert model(torch.full((1, *shape), np.nan)).isfinite().all()


def test_a_group_shares_one_fold():
    labels, groups = np.arange(100) // 50, np.arange(100) // 5
    folds = fold_numbers(labels, 0, groups)
    assert all(len(set(folds[groups == group])) == 1 for group in range(20))
    assert np.bincount(folds[labels == 1]).tolist() == [10] * 5
