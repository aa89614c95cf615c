import numpy as np
import pytest

from fedthorn import load_model
from tests.tasks.arrays.support import saved, waves


@pytest.mark.slow
def test_real_sites_train_on_their_own_signals(deployment):
    deployment.init("a", "b", "c")
    deployment.serve()
    for seed, name in enumerate("abc"):
        saved(deployment.root / f"{name}.npz", waves(200, seed))
        deployment.site(name, f"data={name}.npz")
    reference = saved(deployment.root / "reference.npz", waves(100, seed=5))
    settings = "dataset=site-arrays", f"reference={reference}", "rounds=1", "local-epochs=8"
    command = deployment.run(*settings)
    assert command.finish() == 0, command.output
    assert deployment.out.summary()["data_notes"] == []
    new = waves(100, seed=9)
    answers = load_model(deployment.out.path).predict_columns(new["inputs"])
    assert np.mean(answers["label"] == new["labels"]) > 0.9
    assert "overruled" in answers
