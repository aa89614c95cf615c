"""Trains once with FedAvg and once with Thorn, and prints what each reached."""

from fedthorn import Reference, Thorn  # first, so that Ray stays on loopback

# isort: split
from collections import Counter

from flwr.app import ArrayRecord, Context
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from survival import cox_loss, evaluate, new_model, study

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    data, lines = study(context.run_config["data"]), []
    inputs, time, event = data.reference
    reference = Reference(new_model(data), inputs, (time, event), loss=cox_loss)
    nodes = len(data.regions)
    options = {"min_available_nodes": nodes, "min_train_nodes": nodes, "fraction_evaluate": 0}
    thorn = Thorn(reference=reference, **options)
    for strategy in (FedAvg(**options), thorn):
        model = new_model(data)
        result = strategy.start(grid, ArrayRecord(model.state_dict()), context.run_config["rounds"])
        model.load_state_dict(result.arrays.to_torch_state_dict())
        figures = (f"{name} {value:.3f}" for name, value in evaluate(model, data.test).items())
        lines.append(f"{type(strategy).__name__}: {', '.join(figures)}")
    excluded = Counter(verdict.client for report in thorn.reports for verdict in report.excluded)
    print(*lines, f"Rounds in which Thorn left a region out: {dict(excluded)}", sep="\n")
