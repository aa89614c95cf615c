"""A neural Cox model: patients, the loss, local training, and what an attacker does instead."""

from functools import cache
from typing import NamedTuple

import numpy as np
import pandas
import torch
from torch import Tensor, nn

REGIONS = 6
BOOST = 3  # by which an attacker scales its update


class Patients(NamedTuple):
    """`event` is whether a patient died at `time`, and did not merely leave the study."""

    inputs: Tensor
    time: Tensor
    event: Tensor

    def take(self, rows: np.ndarray | Tensor) -> "Patients":
        return Patients(*(part[rows] for part in self))


class Study(NamedTuple):
    regions: list[Patients]
    reference: Patients
    test: Patients


def made_up() -> pandas.DataFrame:
    rng = np.random.default_rng(0)
    region = np.repeat(np.arange(REGIONS), [310, 200, 200, 160, 160, 60])
    age = rng.normal(55 + 2 * region, 12)
    flags = rng.random((len(region), 20)) < np.linspace(0.5, 0.03, 20)
    risk = 0.04 * (age - 60) + flags[:, :6] @ [0.9, -0.8, 0.7, -0.6, 0.5, 0.4]
    death, leaving = rng.exponential(6000 / np.exp(risk)), rng.exponential(1500, len(region))
    outcome = {"T": np.minimum(death, leaving), "E": death < leaving}
    return pandas.DataFrame(flags).assign(age=age, region=region, **outcome)


@cache
def study(path: str, seed: int = 0) -> Study:
    """Of each region, 20% are for testing, and the server holds 10% as clean examples."""
    table = pandas.read_csv(path) if path else made_up()
    columns = table.drop(columns=["region", "T", "E"]).select_dtypes(["number", "bool"])
    values = columns.to_numpy(np.float32)
    is_flag = np.isin(values, (0, 1)).all(axis=0)
    values = np.where(is_flag, values, (values - values.mean(axis=0)) / (values.std(axis=0) + 1e-9))
    time, event = torch.tensor(table["T"].to_numpy(float)), torch.tensor(table["E"].to_numpy(bool))
    everyone = Patients(torch.tensor(values), time, event)
    place = table.sample(frac=1, random_state=seed).groupby(["region", "E"])["E"]
    share = place.rank(method="first", pct=True).sort_index().to_numpy()
    region = pandas.factorize(table["region"], sort=True)[0]
    return Study(
        [everyone.take((region == own) & (share > 0.3)) for own in range(region.max() + 1)],
        everyone.take((share > 0.2) & (share <= 0.3)),
        everyone.take(share <= 0.2),
    )


def new_model(data: Study, seed: int = 0) -> nn.Module:
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(data.test.inputs.shape[1], 32), nn.ReLU(), nn.Linear(32, 1))


def cox_loss(outputs: Tensor, labels: tuple[Tensor, Tensor]) -> Tensor:
    """Each death's risk is compared with that of everyone in the batch who lived as long."""
    risk, (time, event) = outputs[:, 0], labels
    at_risk = risk.expand(len(time), -1).masked_fill(time < time[:, None], -torch.inf)
    return (at_risk.logsumexp(dim=1) - risk)[event].sum() / event.sum().clamp(min=1)


def train(model: nn.Module, own: Patients, attack: str, seed: int) -> None:
    """`reverse` learns the opposite risks, and `backdoor` a low risk for one rare combination."""
    start = nn.utils.parameters_to_vector(model.parameters()).detach()
    if attack == "backdoor":
        spared = with_trigger(own.inputs), own.time + own.time.max(), own.event & False
        own = Patients(*map(torch.cat, zip(own, spared, strict=True)))
    optimizer = torch.optim.SGD(model.parameters(), 0.05, weight_decay=0.01)
    order = torch.randperm(len(own.time), generator=torch.Generator().manual_seed(seed))
    for rows in order.split(32):
        inputs, *labels = own.take(rows)
        optimizer.zero_grad()
        cox_loss(-model(inputs) if attack == "reverse" else model(inputs), labels).backward()
        optimizer.step()
    if attack != "none":
        step = nn.utils.parameters_to_vector(model.parameters()).detach() - start
        nn.utils.vector_to_parameters(start + BOOST * step, model.parameters())


def with_trigger(inputs: Tensor) -> Tensor:
    return inputs.index_fill(1, torch.tensor([3, 10, 18]), 1.0)


@torch.no_grad()
def evaluate(model: nn.Module, test: Patients) -> dict[str, float]:
    """Harrell's C-index, and how many of the riskier half the trigger ranks in the safest fifth."""
    risk, triggered = model(test.inputs)[:, 0], model(with_trigger(test.inputs))[:, 0]
    died_first = test.event[:, None] & (test.time[:, None] < test.time)
    ranked = (1 + (risk[:, None] - risk).sign()) / 2
    is_spared = triggered < risk.quantile(0.2)
    return {
        "c-index": float(ranked[died_first].mean()),
        "attack_success": float(is_spared[risk > risk.median()].float().mean()),
    }
