"""A round in which each LoRA adapter is one weight: the product of its factors.

(B R, R^-1 A) is the same adapter as (B, A), and mean(B) mean(A) is not mean(B A). So rules and
stages are shown products, and their result is turned back into factors. None of them knows of it.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from fedthorn.strategies.core.knowledge import Knowledge, LayerInputs, Probe, Training
from fedthorn.strategies.core.layout import Layout, Model
from fedthorn.strategies.core.merge import copied, merged_model
from fedthorn.strategies.core.updates import Indices, Updates
from fedthorn.strategies.core.validation import Intake, read_only
from fedthorn.strategies.lora.adapters import Adapter, adapters_in
from fedthorn.strategies.lora.folding import Angles, Fold, Shape, folded_shapes
from fedthorn.strategies.numerics.arrays import Matrix, Vector
from fedthorn.strategies.numerics.low_rank import ROUNDING, inner_products, summed
from fedthorn.strategies.numerics.seeds import stream
from fedthorn.strategies.numerics.threads import in_order

T = TypeVar("T")
Arrays = dict[str, NDArray[Any]]


def layout_of_products(layout: Layout) -> Layout:
    adapters = adapters_in(layout.parameters)
    shapes = folded_shapes([adapter.shape for adapter in adapters])
    return replace(layout, parameters=_replaced(layout.parameters, adapters, shapes))


class Products:
    """`updates` is what a defense is shown. Without adapters, everything passes as it is."""

    def __init__(self, intake: Intake, seed: int, last: Model, *, as_sent: bool = False) -> None:
        """`last` holds the `base_factors` of the round before."""
        self.replies, self._seed = intake.updates, seed
        # A factor that clients do not send leaves them no choice of the other.
        sent = {n: s for n, s in self.replies.layout.parameters.items() if n not in intake.unsent}
        self.adapters = [] if as_sent else adapters_in(sent)
        self._last = last
        if intake.first and self.adapters:  # a median of factors is no product that anyone sent
            base = self.replies.base
            unused = {one.up: np.zeros_like(base[one.up]) for one in self.adapters}
            self.replies = replace(self.replies, base={**base, **unused})

    @cached_property
    def updates(self) -> Updates:
        if not self.adapters:
            return self.replies
        base, *models = (
            read_only(_replaced(model, self.adapters, [view.shown[at] for view in self._views]))
            for at, model in enumerate((self.replies.base, *self.replies.models))
        )
        layout, shapes = self.replies.layout, [view.shown[0].shape for view in self._views]
        layout = replace(layout, parameters=_replaced(layout.parameters, self.adapters, shapes))
        return replace(self.replies, layout=layout, base=base, models=tuple(models))

    def factored(self, model: Model, counted: Collection[str]) -> Model:
        """A model of products, into which the `counted` clients went, as one of adapters."""
        if not self.adapters:
            return model
        absent = [at for at, client in enumerate(self.replies.ids, 1) if client not in counted]
        found = in_order(lambda view: view.arrays(model[view.adapter.name], absent), self._views)
        arrays = {**model, **{name: array for pair in found for name, array in pair.items()}}
        return {name: arrays[name] for name in self.replies.base}

    def as_clients_factor(self, model: Model) -> Model:
        """The same products, in factors near those of the median reply."""
        if not self.adapters:
            return model
        found = in_order(lambda one: one.near_median(model, self.replies.models), self.adapters)
        return {**model, **{name: array for pair in found for name, array in pair.items()}}

    def as_sent(self, updates: Updates) -> Updates:
        """The same clients with the same counts, and the arrays that they sent."""
        if not self.adapters:
            return updates
        rows = {client: row for row, client in enumerate(self.replies.ids)}
        sent = self.replies.take([rows[client] for client in updates.ids if client in rows])
        return replace(sent, counts=updates.counts) if sent.ids == updates.ids else sent

    def aligned(self, updates: Updates) -> Updates:
        """With all that stages did to them, in factors that follow from the products alone."""
        alone = (updates.take([row]) for row in range(len(updates)))
        models = (self.factored(merged_model(one, one.combine([1])), one.ids) for one in alone)
        return replace(self.as_sent(updates), models=tuple(models))

    def adapt(self, known: Knowledge) -> Knowledge:
        """With the clients' ranks, and a probe that takes models of products."""
        if not self.adapters:
            return known
        downs = (model[self.adapters[0].down] for model in self.replies.models)
        ranks = (int(down.reshape(len(down), -1).any(axis=1).sum()) for down in downs)
        probe = None if known.probe is None else _ProbeOfProducts(known.probe, self)
        return replace(known, probe=probe, ranks=dict(zip(self.replies.ids, ranks, strict=True)))

    def products_of(self, model: Model) -> Model:
        """The products of a model that is no reply, such as one that the server trained."""
        return _replaced(model, self.adapters, [view.products_of(model) for view in self._views])

    def base_factors(self) -> Model:
        """For the next round, since a step with momentum lies partly along the last one."""
        folded = (view.adapter for view in self._views if view.gram is not None)
        return copied({n: self.replies.base[n] for one in folded for n in (one.down, one.up)})

    @cached_property
    def _views(self) -> list["_View"]:
        base, shapes = self.replies.base, folded_shapes([one.shape for one in self.adapters])

        def view(at: int) -> _View:
            one, models = self.adapters[at], [base, *self.replies.models]
            if all(np.shape(self._last.get(n, ())) == base[n].shape for n in (one.down, one.up)):
                models.append(self._last)
            return _View(one, shapes[at], models, stream(self._seed, "folding", at))

        return list(in_order(view, range(len(self.adapters)))) if self.adapters else []


class _View:
    """One adapter in each of `models`, of which the first is the base."""

    def __init__(
        self, adapter: Adapter, shape: Shape, models: Sequence[Model], rng: np.random.Generator
    ) -> None:
        self.adapter, self._models = adapter, models
        self._fold = Fold.of(adapter.shape, shape, rng)
        factors = [adapter.factors(model) for model in models]
        rows = np.array([self._fold(own).ravel() for own in factors])
        rows[1:] -= rows[0]
        self.gram = None
        if shape == adapter.shape:
            rows[~_is_real(np.vecdot(rows, rows))] = 0
        else:
            gram = inner_products(factors)
            gram[1:] -= gram[0]
            gram[:, 1:] -= gram[:, :1]
            is_real = _is_real(np.diag(gram))
            self.gram = gram * np.outer(is_real, is_real)
            rows = Angles.of(self.gram).imposed(rows)
        rows[1:] += rows[0]
        self.shown = rows.astype(np.float32).reshape(-1, *shape)

    def arrays(self, product: NDArray[Any], absent: Sequence[int]) -> Arrays:
        base, adapter = self._models[0], self.adapter
        if np.array_equal(product, self.shown[0]):
            return copied({name: base[name] for name in (adapter.down, adapter.up)})
        if self.gram is None:
            return adapter.arrays([product.astype(float)], base)
        present = np.delete(np.arange(len(self.shown)), list(absent))
        rows = self.shown[present].reshape(len(present), -1).astype(float)
        rows[1:] -= rows[0]
        step, angles = product.ravel() - rows[0], Angles.of(self.gram[np.ix_(present, present)])
        weights = angles.weights(rows, step)
        weights[np.abs(weights) * angles.lengths < ROUNDING * np.linalg.norm(step)] = 0
        weights[0] += 1 - weights[1:].sum()
        used = np.flatnonzero(weights).tolist() or [0]
        parts = [adapter.factors(self._models[at]) for at in present[used]]
        return adapter.arrays(summed(parts, weights[used]), base)

    def products_of(self, model: Model) -> Matrix:
        own, base = (self._fold(self.adapter.factors(one)) for one in (model, self._models[0]))
        return np.asarray(self.shown[0] + (own - base))


@dataclass(frozen=True)
class _ProbeOfProducts:
    probe: Probe
    products: Products

    @property
    def labels(self) -> NDArray[Any] | None:
        return self.probe.labels

    @property
    def has_own_loss(self) -> bool:
        return self.probe.has_own_loss

    def own_losses(self, model: Model) -> NDArray[np.float64]:
        return self.probe.own_losses(self._factored(model))

    def logits(self, model: Model, limit: int | None = None) -> NDArray[Any]:
        return self.probe.logits(self._factored(model), limit)

    def layer_inputs(self, model: Model) -> list[LayerInputs]:
        """A product has the inputs of its A, unless it was folded."""
        adapters = self.products.adapters
        names = {one.down: one.name for one in adapters if model[one.name].shape == one.shape}
        layers = self.probe.layer_inputs(self._factored(model))
        renamed = (layer._replace(weight=names.get(layer.weight, layer.weight)) for layer in layers)
        return [layer for layer in renamed if layer.weight in model]

    def __len__(self) -> int:
        return len(self.probe)

    def features(self, model: Model, limit: int) -> NDArray[Any]:
        return self.probe.features(self._factored(model), limit)

    def on_noise(self, count: int, seed: int, labels: Indices | None = None) -> Probe:
        return replace(self, probe=self.probe.on_noise(count, seed, labels))

    def trained(self, model: Model, training: Training) -> tuple[Model, Vector]:
        """A product is trained through factors of our choosing, since they set the pace."""
        adapters = self.products.adapters
        factors = {one.name: (one.down, one.up) for one in adapters}
        names = [own for name in training.parameters for own in factors.get(name, [name])]
        arrays, losses = self.probe.trained(
            self.products.factored(model, self.products.replies.ids),
            replace(training, parameters=names),
        )
        return self.products.products_of(arrays), losses

    def _factored(self, model: Model) -> Model:
        pairs = zip(self.products.updates.models, self.products.replies.models, strict=True)
        sent = next((reply for shown, reply in pairs if shown is model), None)
        return sent or self.products.factored(model, self.products.replies.ids)


def _is_real(squares: NDArray[np.float64]) -> NDArray[np.bool_]:
    """Whether each change is more than another factoring of the base, which comes first."""
    return np.asarray(squares > ROUNDING**2 * squares[0])


def _replaced(
    named: Mapping[str, T], adapters: Sequence[Adapter], products: Sequence[T]
) -> dict[str, T]:
    """Each adapter's product in the place of its factors."""
    instead = {one.down: (one.name, own) for one, own in zip(adapters, products, strict=True)}
    dropped = {one.up for one in adapters}
    return dict(instead.get(n, (n, value)) for n, value in named.items() if n not in dropped)
