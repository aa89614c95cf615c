"""A plain Flower app that does the reference setting's training, under FedAvg."""

import plain_training
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg

client = ClientApp()
server = ServerApp()


@client.train()
def train(message: Message, context: Context) -> Message:
    folder, number = context.run_config["folder"], context.node_config["partition-id"]
    sent = message.content["arrays"].to_torch_state_dict()
    state, count = plain_training.train(folder, number, sent)
    content = {"arrays": ArrayRecord(state), "metrics": MetricRecord({"num-examples": count})}
    return Message(RecordDict(content), reply_to=message)


@server.main()
def main(grid: Grid, context: Context) -> None:
    settings = context.run_config

    def evaluate(number: int, arrays: ArrayRecord) -> None:
        accuracy = plain_training.accuracy(settings["folder"], arrays.to_torch_state_dict())
        print(f"round ended with accuracy {accuracy}", flush=True)

    strategy = FedAvg(0.5, 0, settings["sampled"], min_available_nodes=settings["clients"])
    initial = ArrayRecord(plain_training.model(settings["folder"]).state_dict())
    strategy.start(grid, initial, settings["rounds"], evaluate_fn=evaluate)
