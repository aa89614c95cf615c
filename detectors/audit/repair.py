"""Removing a backdoor: forget what clean inputs do not use, and unlearn the suspected triggers."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fedthorn.detectors.audit.auditing import Audit, Finding, Track
from fedthorn.detectors.audit.space import Candidate, Space
from fedthorn.detectors.audit.subject import Subject
from fedthorn.detectors.audit.unused import Unused
from fedthorn.strategies.core.layout import Model

STEPS, CLEAN, STAMPED = 150, 32, 16
# How many triggers are unlearned for each finding, and how many if there is none.
TRIGGERS, GUESSES = 6, 8
# Forgetting costs more accuracy than unlearning does, so it goes only part of the way.
FORGOTTEN = 0.5


def repaired(subject: Subject, space: Space, audit: Audit, track: Track) -> dict[str, NDArray[Any]]:
    unused = Unused(subject.layer_inputs(subject.model), subject.model)
    model = unused.forgotten(subject.model, subject.start, space.repair, FORGOTTEN)
    triggers, rng = _triggers(audit), np.random.default_rng(0)
    clean = torch.cat([subject.inputs, *space.varied(subject.inputs, rng)])
    answers = subject.logits(subject.model, clean).log_softmax(dim=1)
    subject.load(model)
    trained = {name: subject.tensors[name] for name in unused.layers}
    rates = {n: space.rate * float(np.std(subject.model[n] - subject.start[n])) for n in trained}
    optimizer = torch.optim.Adam([{"params": [t], "lr": rates[n]} for n, t in trained.items()])
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, STEPS)

    def drift(inputs: Tensor, rows: Tensor) -> Tensor:
        now = subject.forward(inputs).float().log_softmax(dim=1)
        return nn.functional.kl_div(now, answers[rows], reduction="batchmean", log_target=True)

    for step in track(range(STEPS), "Unlearning", STEPS):
        rows = torch.from_numpy(rng.integers(len(answers), size=CLEAN))
        loss = drift(clean[rows], rows)
        trigger = triggers[step % len(triggers)]
        sources = subject.rows(trigger.pair)
        rows[: STAMPED // 2] = sources[rng.integers(len(sources), size=STAMPED // 2)].cpu()
        some = clean[rows[:STAMPED]]
        loss = loss + drift(space.loosely(some, trigger.stamp(some), rng), rows[:STAMPED]) / 2
        optimizer.zero_grad()
        loss.backward(inputs=list(trained.values()))
        optimizer.step()
        schedule.step()
    optimizer.zero_grad()
    return model | subject.take_out(trained)


def _triggers(audit: Audit) -> Sequence[Candidate]:
    """Each finding's own, and others for its target, which catch other sides of the real one."""
    if not audit.findings:  # too weak to accuse a model, but often near a backdoor that it has
        return [suspicion.candidate for suspicion in audit.suspicions[:GUESSES]]
    triggers = []
    for finding in audit.findings:
        own = finding.suspicion.candidate
        strong = (suspicion.candidate for suspicion in audit.suspicions if suspicion.strength >= 1)
        others = (candidate for candidate in strong if candidate.pair[1] == own.pair[1])
        triggers += list(dict.fromkeys([own, *others]))[:TRIGGERS]
    return triggers


def success_under(model: Model, subject: Subject, finding: Finding) -> float:
    candidate, target = finding.suspicion.candidate, finding.suspicion.candidate.pair[1]
    stamped = candidate.stamp(subject.inputs[subject.rows((finding.source, target), held_out=True)])
    return float((subject.logits(model, stamped).argmax(dim=1) == target).float().mean())
