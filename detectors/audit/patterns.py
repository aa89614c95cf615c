"""Triggers in images and signals: a patch, a wave or any faint pattern, by gradient ascent."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import product

import numpy as np
import torch
from torch import Tensor, nn

from fedthorn.detectors.audit.case import Case, Pair
from fedthorn.detectors.audit.edits import Edits
from fedthorn.detectors.audit.space import Candidate, Display, Search, Space, Stamp

STEPS, EXAMPLES_PER_STEP = 12, 4
FREQUENCIES, SAMPLE = 8, 500
AXES, PAST_THE_END = 2, 1.2
# What suspects share is sought outside the directions with this share of the examples' variance.
UNUSUAL = 1e-3
# There, most of their pairs must be more alike than this share of the examples' pairs, and at least
# by the cosine. A single pair is alike by chance more often.
ALIKE, ALIKE_IF_TWO, LEAST_COSINE = 0.98, 0.999, 0.15

# A mask of the places that are replaced, and what is added to the input.
Overlay = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class PatternSpace(Space):
    """The search sees an input as planes: (channels, height, width), from 0 at `low` to 1."""

    low: float
    high: float
    forgetting, unused = 3e-4, 1e-4

    @abstractmethod
    def _radius(self, planes: Tensor) -> float:
        """The length of a faint pattern."""

    @abstractmethod
    def _patch_sides(self, planes: Tensor) -> tuple[int, int]: ...

    @abstractmethod
    def _describe(self, mask: Tensor, pattern: Tensor) -> Display: ...

    def _to_planes(self, inputs: Tensor) -> Tensor:
        return (inputs.float() - self.low) / (self.high - self.low)

    def _to_inputs(self, planes: Tensor) -> Tensor:
        return self.low + planes * (self.high - self.low)

    def candidates(self, search: Search) -> Iterator[list[Candidate]]:
        fills = _plain_fills(self._to_planes(search.case.inputs[:1]))
        plain = self._selector(search, self._cut_out(fills))
        strongest = self._selector(search, self._cut_out(fills), _odds)
        size = max(1, search.case.probe.batch // EXAMPLES_PER_STEP)
        for start in range(0, len(search.pairs), size):
            pairs = search.pairs[start : start + size]
            for pair, found in zip(pairs, self._search_pairs(search, pairs, plain), strict=True):
                yield [*found, self._candidate(pair, "plain patch", *strongest(pair))]

    def random_trigger(self, case: Case, rng: np.random.Generator) -> Stamp:
        """A patch of high and low dots, or noise that is mixed into the whole input."""
        like = self._to_planes(case.inputs[0])
        noise = like.new_tensor(rng.random(like.shape))
        if rng.random() < 0.3:
            return partial(self._stamp, torch.full_like(noise, 0.2), 0.2 * noise)
        patches = self._cut_out(noise.round()[None])
        return partial(self._stamp, *patches[rng.integers(len(patches))])

    def perturb_trigger(self, clean: Tensor, stamped: Tensor, rng: np.random.Generator) -> Tensor:
        strengths = rng.uniform(0.5, 1.1, (len(clean), *[1] * (clean.ndim - 1)))
        return clean + (stamped - clean) * stamped.float().new_tensor(strengths)

    def _search_pairs(
        self, search: Search, pairs: Sequence[Pair], plain: Callable[[Pair], Overlay]
    ) -> Iterator[list[Candidate]]:
        """The free pattern shows which frequencies a wave may have, and where a patch may lie.

        A plain patch is the other start, since no gradient leads to inactive units.
        """
        inputs = self._to_planes(search.case.inputs[:1])
        ascend, radius = partial(self._ascend, search, pairs), self._radius(inputs)
        nothing = torch.zeros(len(pairs), *inputs.shape[1:], device=inputs.device)
        faint = ascend(nothing, nothing, partial(_within_ball, radius, None))
        wave = ascend(nothing, nothing, partial(_within_ball, radius, _top_frequencies(faint)))
        starts = [
            self._selector(search, [(window, window * (own > 0)), plain(pair)])(pair)
            for pair, window, own in zip(pairs, self._strongest_windows(faint), faint, strict=True)
        ]
        windows, patch = map(torch.stack, zip(*starts, strict=True))
        patch = ascend(windows, patch, partial(_within_box, windows))
        extremes = cache(lambda source: self._selector(search, self._extremes(search.case, source)))
        kinds = {"pattern": (nothing, faint), "wave": (nothing, wave), "patch": (windows, patch)}
        for at, pair in enumerate(pairs):
            found = [self._candidate(pair, k, own[at], add[at]) for k, (own, add) in kinds.items()]
            rare = self._candidate(pair, "extreme", *extremes(pair[0])(pair))
            yield [*found, replace(rare, show=lambda: {"text": "a shift towards rare inputs"})]

    def _extremes(self, case: Case, source: int | None) -> list[Overlay]:
        """Shifts to just past the ends of the examples' main axes, where only rare inputs lie."""
        own = case.inputs if source is None else case.inputs[case.truth[:, source]]
        images = self._to_planes(own[:100])
        centred = (images - images.mean(dim=0)).flatten(1)
        axes = torch.linalg.svd(centred, full_matrices=False).Vh[:AXES]
        ends = torch.stack(tuple((centred @ axes.T).aminmax(dim=0)))
        shifts = (PAST_THE_END * ends[..., None] * axes).reshape(-1, *images.shape[1:])
        return [(0 * shift, shift) for shift in shifts]

    def from_suspects(
        self, search: Search, suspects: Tensor, pairs: Sequence[Pair]
    ) -> Iterator[list[Candidate]]:
        """Lay each window of a suspect over clean inputs, and then all its fine detail."""
        suspects = self._to_planes(suspects)
        padded = nn.functional.pad(suspects, [1] * 4, "replicate")
        details = suspects - nn.functional.avg_pool2d(padded, 3, 1)
        details *= self._radius(suspects) / _lengths(details)
        overlays = {
            "patch": self._cut_out(suspects),
            "pattern": [(0 * own, own) for own in details],
        }
        best = {kind: self._selector(search, own) for kind, own in overlays.items()}
        for pair in pairs:
            patch, pattern = (self._candidate(pair, name, *best[name](pair)) for name in best)
            # A picture of it would be one of the suspect, which may show a person.
            yield [
                patch,
                replace(pattern, show=lambda: {"text": "a suspicious input's detail"}),
            ]

    def shared_by(self, case: Case, suspects: Tensor, pairs: Sequence[Pair]) -> Iterator[Candidate]:
        """How their mean differs from the source's, if they are alike in what examples lack."""
        planes, own = self._to_planes(case.inputs[:SAMPLE]), self._to_planes(suspects)
        if _are_alike(own.flatten(1), planes.flatten(1)):
            for pair in pairs:
                usual = self._to_planes(case.inputs[case.rows(pair, held_out=False)]).mean(dim=0)
                stamp = partial(self._stamp, 0 * usual, own.mean(dim=0) - usual)
                # A picture of it would be one of the suspects, which may show a person.
                shown: Display = {"text": "what the suspicious inputs share"}
                yield Candidate(pair, "shared", stamp, partial(dict, shown), is_shared=True)

    def _selector(
        self,
        search: Search,
        overlays: Sequence[Overlay],
        worth: Callable[[Search, Tensor], Tensor] = Search.lead_over_cleaned,
    ) -> Callable[[Pair], Overlay]:
        """Gives the best overlay for a pair. One try on a source class serves for all targets."""

        @cache
        def gains(source: int | None) -> Tensor:
            def apply(chosen: Sequence[int], images: Tensor) -> Tensor:
                return self._stamp(*overlays[chosen[0]], images)

            rows = search.case.searched_rows(source)[:EXAMPLES_PER_STEP]
            edits = Edits(search, search.case.inputs[rows], apply, worth)
            return edits.gains([(at,) for at in range(len(overlays))])

        return lambda pair: overlays[int(gains(pair[0])[:, pair[1]].argmax())]

    def _candidate(self, pair: Pair, kind: str, mask: Tensor, pattern: Tensor) -> Candidate:
        stamp, show = partial(self._stamp, mask, pattern), partial(self._describe, mask, pattern)
        return Candidate(pair, kind, stamp, show)

    def _ascend(
        self,
        search: Search,
        pairs: Sequence[Pair],
        masks: Tensor,
        patterns: Tensor,
        step: Callable[[Tensor, Tensor, float], Tensor],
    ) -> Tensor:
        case, momentum = search.case, torch.zeros_like(patterns)
        own = [case.rows(pair, held_out=False) for pair in pairs]
        targets = torch.tensor([t for _, t in pairs]).repeat_interleave(EXAMPLES_PER_STEP)
        for number in range(STEPS):
            places = torch.arange(EXAMPLES_PER_STEP) + number * EXAMPLES_PER_STEP
            rows = torch.stack([rows[places % len(rows)] for rows in own])
            patterns = patterns.detach().requires_grad_()
            slope = torch.zeros_like(patterns)
            for model, sign in ((case.model, 1), (search.cleaned, -1)):
                case.probe.load(model)
                stamped = self._stamp(masks[:, None], patterns[:, None], case.inputs[rows])
                gain = case.forward(stamped.flatten(0, 1))[range(len(targets)), targets].sum()
                slope += sign * torch.autograd.grad(gain, patterns)[0].nan_to_num()
            momentum = momentum / 2 + slope / _lengths(slope)
            patterns = step(patterns.detach(), momentum, 0.35 * (1 - 0.7 * number / STEPS))
        return patterns

    def _stamp(self, mask: Tensor, pattern: Tensor, inputs: Tensor) -> Tensor:
        return self._to_inputs(self._to_planes(inputs) * (1 - mask) + pattern)

    def _cut_out(self, planes: Tensor) -> list[Overlay]:
        """Windows of each input, which overlap by half and reach every edge."""
        (height, width), whole, windows = self._patch_sides(planes), planes.shape[-2:], []
        for top, left in product(*map(_starts, whole, (height, width))):
            windows.append(torch.zeros_like(planes[0]))
            windows[-1][:, top : top + height, left : left + width] = 1
        return [(window, window * own) for own in planes for window in windows]

    def _strongest_windows(self, patterns: Tensor) -> Tensor:
        height, width = sides = self._patch_sides(patterns)
        energies = nn.functional.avg_pool2d(patterns.square().sum(dim=1), sides, stride=1)
        windows = torch.zeros_like(patterns)
        for window, energy in zip(windows, _discount_common(energies), strict=True):
            top, left = divmod(int(energy.argmax()), energy.shape[1])
            window[:, top : top + height, left : left + width] = 1
        return windows


def _odds(search: Search, inputs: Tensor) -> Tensor:
    return search.case.odds(search.case.model, inputs)


def _are_alike(suspects: Tensor, examples: Tensor) -> bool:
    """Half of the examples say what is usual, and the others how alike honest inputs get."""
    centre = examples[::2].mean(dim=0)
    _, spreads, axes = torch.linalg.svd(examples[::2] - centre, full_matrices=False)
    ridge = UNUSUAL * spreads.square().sum() + 1e-20
    usual = 1 - (ridge / (spreads.square() + ridge)).sqrt()

    def cosines(inputs: Tensor) -> Tensor:
        rest = inputs - centre - ((inputs - centre) @ axes.T * usual) @ axes
        return 1 - torch.pdist(nn.functional.normalize(rest)).square() / 2

    if len(examples) < 4:
        return False
    honest = cosines(examples[1::2]).quantile(ALIKE if len(suspects) > 2 else ALIKE_IF_TWO)
    return bool((cosines(suspects) > honest.clamp(min=LEAST_COSINE)).float().mean() > 0.5)


def _lengths(patterns: Tensor) -> Tensor:
    return patterns.square().sum(dim=(1, 2, 3), keepdim=True).sqrt().clamp(min=1e-20)


def _within_ball(
    radius: float, bands: Tensor | None, patterns: Tensor, direction: Tensor, size: float
) -> Tensor:
    if bands is not None:
        direction = torch.fft.irfft2(bands * torch.fft.rfft2(direction), direction.shape[-2:])
    moved = patterns + size * radius * direction / _lengths(direction)
    return moved * (radius / _lengths(moved)).clamp(max=1)


def _within_box(windows: Tensor, patterns: Tensor, direction: Tensor, size: float) -> Tensor:
    return windows * (patterns + size / 2 * direction.sign()).clamp(0, 1)


def _discount_common(energies: Tensor) -> Tensor:
    """Discounted where the patterns for other pairs are strong too, as on the object itself."""
    # On a GPU, torch's own median warns that its unused indices may not repeat.
    medians = energies.sort(dim=0).values[(len(energies) - 1) // 2]
    return energies / medians.sqrt().clamp(min=1e-9)


def _top_frequencies(patterns: Tensor) -> Tensor:
    power = torch.fft.rfft2(patterns).abs().square().sum(dim=1, keepdim=True)
    power = _discount_common(power)
    strongest = power.flatten(1).topk(min(FREQUENCIES, power[0].numel())).values[:, -1]
    bands: Tensor = power >= strongest[:, None, None, None]
    return bands


def _plain_fills(images: Tensor) -> Tensor:
    """High, low and chequered."""
    rows, columns = (torch.arange(side, device=images.device) for side in images.shape[-2:])
    chequered = ((rows[:, None] + columns) % 2).float().expand_as(images[0])
    return torch.stack([torch.ones_like(chequered), torch.zeros_like(chequered), chequered])


def _starts(length: int, side: int) -> list[int]:
    return [*range(0, length - side, max(1, side // 2)), length - side]
