"""Which defenses the shared tests can try on which models, and what each must be given."""

from collections import OrderedDict

import numpy as np
from torch import nn

from fedthorn import Reference
from fedthorn.strategies.defenses import DEFENSES
from tests.support import server_training

RUN_THE_MODEL = [name for name, kind in DEFENSES.items() if getattr(kind, "runs_model", False)]
# MARS needs a convolution, which `tests.support.network` lacks. test_model_rules.py has one.
ON_NETWORK = [name for name in DEFENSES if name != "mars"]
ON_ARRAYS = [name for name in ON_NETWORK if name not in RUN_THE_MODEL]

_LAYERS = {"conv": nn.Linear(3, 4), "norm": nn.BatchNorm1d(4, affine=False), "out": nn.Linear(4, 3)}
_INPUTS = np.random.default_rng(0).normal(size=(12, 3))
_REFERENCE = Reference(nn.Sequential(OrderedDict(_LAYERS)), _INPUTS, np.arange(12) % 3)


def knowledge(defense):
    """For `tests.support.network`."""
    reference = _REFERENCE if defense in RUN_THE_MODEL else None
    return {"server_update": server_training, "reference": reference}
