"""An ordinary ServerApp. The lines that unlearning adds are marked with +."""

from flwr.app import ArrayRecord, ConfigRecord, Context
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from task import CLIENTS, network, part

from fedunlearn.flower.server import request_unlearning  # +

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    model = network()
    strategy = FedAvg(fraction_evaluate=0, min_train_nodes=CLIENTS, min_available_nodes=CLIENTS)
    trained = strategy.start(grid, ArrayRecord(model.state_dict()), num_rounds=4)
    model.load_state_dict(trained.arrays.to_torch_state_dict())

    outcome = request_unlearning(  # +
        grid, model, client="1", request="class-7", gone=[7], validation=part(CLIENTS)
    )
    print(f"Class 7 is {outcome.verdict}; the others are at {outcome.accuracy_after:.1%}.")  # +
    arrays = ArrayRecord(outcome.model.state_dict())  # + raises if the guard refused it
    strategy.start(grid, arrays, num_rounds=1, train_config=ConfigRecord({"retired": 7}))  # +
