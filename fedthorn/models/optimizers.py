"""The optimisers of local training."""

from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim.sgd import sgd


class TrainingSettings(NamedTuple):
    """The settings of a run that local training reads, under the config's names."""

    optimizer: str
    learning_rate: float
    momentum: float
    weight_decay: float
    batch_size: int
    precision: str


class Sgd:
    """`torch.optim.SGD`'s steps, without the seconds that the class takes to import a compiler.

    Momentum starts at zero. The class leaves it uninitialised if a scaler skips the first step.
    """

    def __init__(self, parameters: list[nn.Parameter], settings: TrainingSettings) -> None:
        self.param_groups: list[dict[str, Any]] = [{"params": parameters}]  # for the scaler
        self._momenta = [(parameter, torch.zeros_like(parameter)) for parameter in parameters]
        kinds = {(parameter.device, parameter.dtype) for parameter in parameters}
        self._is_fused = all(dtype.itemsize >= 4 for _, dtype in kinds)
        self._is_one_kernel = self._is_fused and len(kinds) == 1
        self._options: dict[str, Any] = {
            "lr": settings.learning_rate,
            "momentum": settings.momentum,
            "weight_decay": settings.weight_decay,
            "dampening": 0,
            "nesterov": False,
            "maximize": False,
        }

    def zero_grad(self) -> None:
        for parameter, _ in self._momenta:
            parameter.grad = None

    def step(self) -> None:
        if not (used := [(p, p.grad, m) for p, m in self._momenta if p.grad is not None]):
            return
        parameters, gradients, momenta = map(list[Any], zip(*used, strict=True))
        lists = parameters, gradients, momenta if self._options["momentum"] else []
        with torch.no_grad():
            if self._is_one_kernel:  # `sgd` takes longer to group small tensors than to step them
                torch._fused_sgd_(*lists, **self._options, is_first_step=False)
            else:
                sgd(*lists, fused=self._is_fused, foreach=not self._is_fused, **self._options)


class AdamW(torch.optim.AdamW):
    """Keeps a dense gradient for each parameter, into which a sparse one can be added."""

    def __init__(self, parameters: list[nn.Parameter], settings: TrainingSettings) -> None:
        betas, decay = (settings.momentum, 0.999), settings.weight_decay
        super().__init__(parameters, settings.learning_rate, betas, weight_decay=decay, fused=True)
        for parameter in parameters:
            parameter.grad = torch.zeros_like(parameter)

    def zero_grad(self, set_to_none: bool = False) -> None:
        super().zero_grad(set_to_none)


Optimizer = Sgd | AdamW
OPTIMIZERS: dict[str, type[Optimizer]] = {"sgd": Sgd, "adamw": AdamW}
