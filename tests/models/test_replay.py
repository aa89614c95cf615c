import numpy as np
import pytest
import torch

from fedthorn import Attack
from fedthorn.attacks.roles import members_of
from fedthorn.client_app.training import train_client
from fedthorn.models.replay import Replayed
from fedthorn.models.training import train_steps
from fedthorn.tasks.federated_data import prepare
from fedthorn.tasks.learners import make_learner, new_learner
from tests.support import config


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"train_layers": 2, "optimizer": "adamw"},
        {"dataset": "wine", "dropout": 0.3, "class_weight": "balanced"},
        {"dataset": "wine", "model": "binned-mlp", "momentum": 0},
    ],
    ids=str,
)
def test_replayed_steps_give_the_bytes_of_autograd(settings):
    run = config(device="cpu", batch_size=8, **settings)
    data = prepare(run)
    examples = data.test.take(np.arange(21))

    def trained(*, replays):
        learner = new_learner(run, examples.inputs.shape[1:], len(data.classes))
        assert learner.is_replayable
        learner.is_replayable, passes = replays, []
        learner.model.register_forward_pre_hook(lambda *_: passes.append(1))
        losses = [train_steps(learner, examples, seed, 6) for seed in (0, 1)]
        return len(passes), losses, [array.tobytes() for array in learner.arrays().values()]

    replayed, plain = trained(replays=True), trained(replays=False)
    assert (replayed[0], plain[0]) == (2, 12)  # one pass for each size of a batch
    assert replayed[1:] == plain[1:]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * x.max().item(),
        lambda x: x[x > 0].flip(0),
        lambda x: (x + 1).data[1:] * torch.from_numpy((x * x).numpy().T),
        lambda x: torch.tensor([1.0, 2.0]).add_(x[0]),
        lambda x: torch.cat([x.t().t(), (x + 1).t_()]),
        lambda x: torch.stack([*x.split(1), x.sum(0, keepdim=True)]),
    ],
)
def test_a_replay_never_answers_from_the_values_that_were_recorded(function):
    replayed = Replayed(lambda x: [function(x)])
    for values in torch.randn(4, 2, 2, generator=torch.Generator().manual_seed(0)):
        assert torch.equal(replayed(values)[0], function(values))


class SpoilsGradient(Attack):
    def after_step(self, model, ctx):
        ctx.once("hook", lambda: model.output.bias.register_hook(lambda grad: grad * np.nan))


def test_a_plugins_hook_on_the_module_takes_effect():
    run = config(attack=f"{__name__}:SpoilsGradient", batch_size=8, samples_per_client=16)
    data = prepare(run)
    result = train_client(data, members_of(run)[0], 1, make_learner(run, data).initial)
    assert np.isnan(result.arrays["output.bias"]).all()
