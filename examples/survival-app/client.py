"""A region's client, which knows nothing of fedthorn."""

from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from survival import new_model, study, train

app = ClientApp()


@app.train()
def fit(message: Message, context: Context) -> Message:
    config, region = context.run_config, context.node_config["partition-id"]
    data = study(config["data"])
    model, own = new_model(data), data.regions[region]
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    attack = config["attack"] if region == config["attacker"] else "none"
    train(model, own, attack, seed=message.content["config"]["server-round"])
    metrics = MetricRecord({"num-examples": len(own.time), "partition-id": region})
    content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
    return Message(content, reply_to=message)
