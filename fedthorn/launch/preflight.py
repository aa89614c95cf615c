"""The slower checks, which load the data and build the model, still before anything starts."""

from fedthorn.attacks import make_attack
from fedthorn.attacks.roles import scenario_of
from fedthorn.config.schema import Config
from fedthorn.config.specs import is_plugin
from fedthorn.detectors.storage import load_detector
from fedthorn.errors import InputError
from fedthorn.tasks.catalog import AT_SITES, is_path
from fedthorn.tasks.data import Data, prepare, prepare_test_set, root_set_size, split_rows


def preflight(config: Config, *, deployed: bool = False) -> None:
    detector = None if config.gate == "off" else load_detector(config.gate)
    if detector:
        detector.check_can_gate()
    if config.device.startswith("cuda"):
        from fedthorn.tasks.devices import choose_device

        choose_device(config.device)
    if deployed and config.dataset in AT_SITES:
        if root_set_size(config):
            raise InputError("This defense trains on the server's data. Name that as the dataset.")
        return
    is_test_set = deployed and is_path(config.dataset)
    if not is_test_set and config.clients > (examples := len(split_rows(config).train)):
        raise InputError(
            f"{config.clients} clients cannot share {examples} training examples. Use fewer."
        )
    load = prepare_test_set if is_test_set else prepare
    if make_attack(config.attack).has_trigger:
        _check_probe(load(config))
    # Building a model takes seconds, and the usual ones fit all data of their kind.
    unusual = is_plugin(config.model) or config.model == "cnn-fashion" or config.train_layers
    if unusual or (detector and not detector.names_nodes):
        from fedthorn.tasks.learner import make_learner

        learner = make_learner(config, load(config))
        if detector:
            detector.check_fits(learner.layout)


def _check_probe(data: Data) -> None:
    config = data.config
    probe = make_attack(config.attack).probe(data.test, scenario_of(config, data))
    if probe is not None and not len(probe):
        raise InputError(
            f"The test set has no example of source-class {config.source_class}, so attack "
            "success cannot be measured. Raise test-samples or test-fraction."
        )
