"""An ordinary ClientApp. The lines that unlearning adds are marked with +."""

from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from task import fit, network, part

from fedunlearn.flower.client import Holdings, unlearning  # +

app = ClientApp()


@app.train()
def train(message: Message, context: Context) -> Message:
    model = network()
    model.load_state_dict(message.content.array_records["arrays"].to_torch_state_dict())
    images, labels = part(int(context.node_config["partition-id"]))
    kept = labels != int(message.content["config"].get("retired", -1))  # +
    fit(model, images[kept], labels[kept])
    metrics = MetricRecord({"num-examples": int(kept.sum())})
    reply = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
    return Message(reply, reply_to=message)


@unlearning(app)  # +
def holdings(request: str, context: Context) -> Holdings:  # +
    images, labels = part(int(context.node_config["partition-id"]))  # +
    rows = labels == int(request.removeprefix("class-"))  # +
    return Holdings(network(), (images[rows], labels[rows]), (images[~rows], labels[~rows]))  # +
