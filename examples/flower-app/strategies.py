"""The only file that mentions fedthorn."""

from flwr.serverapp.strategy import FedAdam, FedAvg, Strategy

from fedthorn import AnomalyGate, Defended, FedDLAD, RobustStrategy, Thorn


def make_strategy(name: str, nodes: int) -> Strategy:
    options = {"fraction_evaluate": 0.0, "min_train_nodes": nodes, "min_available_nodes": nodes}
    if name == "fedavg":
        return FedAvg(**options)
    if name == "feddlad":
        return FedDLAD(**options)
    if name == "thorn":
        return Thorn(**options)
    if name == "gate":
        return AnomalyGate(FedAvg(**options))
    if name == "fedadam":
        return Defended(FedAdam(**options), "thorn")
    return RobustStrategy(name, **options)
