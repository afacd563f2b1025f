"""Small Flower projects of both generations, and what FedAvg should make of them."""

import numpy as np
from safetensors.numpy import load_file

import fedcore.flower  # noqa: F401  Turns Flower's telemetry off before anything imports it.
from fedcore.api import Job

MANIFEST = """
[project]
name = "lines"
version = "1.0"

[tool.flwr.app.components]
serverapp = "lines.server:app"
clientapp = "lines.client:app"

[tool.flwr.app.config]
rounds = 3
step.size = 0.1
fewest = 2
out = "{out}"
"""

# Least squares. The step shrinks with the round, and grows with a count that the node keeps in its state.
TASK = """
import numpy as np
from flwr.app import ConfigRecord

def rows(context):
    index = context.node_config["partition-id"]
    draw = np.random.default_rng(index)
    x = draw.normal(size=(20 + 15 * index, 3))
    return x, x @ [1.0, -2.0, 0.5] + index

def train(w, b, rate, round, context):
    x, y = rows(context)
    turns = context.state.setdefault("kept", ConfigRecord({"turns": []}))["turns"]
    turns.append(round)
    step, error = rate * len(turns) ** 2 / round, x @ w + b - y
    return w - step * x.T @ error / len(y), b - step * error.mean(keepdims=True), len(y)

def score(w, b, context):
    x, y = rows(context)
    error = x @ w + b - y
    return float((error**2).mean()), len(y), {"mae": float(abs(error).mean()), "oldest": 104.0}
"""

MESSAGES = {
    "server": """
import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

app = ServerApp()

@app.main()
def main(grid, context):
    config = context.run_config
    first = ArrayRecord({"line.w": Array(np.ones(3)), "b": Array(np.zeros(1))})
    strategy = FedAvg(min_available_nodes=config["fewest"], arrayrecord_key="model")
    result = strategy.start(grid, first, config["rounds"], train_config=ConfigRecord({"lr": config["step.size"]}))
    np.savez(config["out"], *result.arrays.to_numpy_ndarrays())
""",
    "client": """
from flwr.app import Array, ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from lines import task

app = ClientApp()

@app.train()
def train(message, context):
    config, model = message.content["config"], message.content["model"]
    w, b, count = task.train(*model.to_numpy_ndarrays(), config["lr"], config["server-round"], context)
    model["line.w"], model["b"] = Array(w), Array(b)
    return Message(RecordDict({"model": model, "figures": MetricRecord({"num-examples": count})}), reply_to=message)

@app.evaluate()
def evaluate(message, context):
    loss, count, more = task.score(*message.content["model"].to_numpy_ndarrays(), context)
    figures = MetricRecord({"num-examples": count, "eval_loss": loss} | more)
    return Message(RecordDict({"figures": figures}), reply_to=message)
""",
}

OLDER = {
    "server": """
import numpy as np
from flwr.server import ServerApp, ServerAppComponents, ServerConfig
from flwr.server.strategy import FedAvg

def server_fn(context):
    config = context.run_config
    strategy = FedAvg(
        min_available_clients=config["fewest"],
        on_fit_config_fn=lambda round: {"lr": config["step.size"], "current_round": round},
        evaluate_fn=lambda round, arrays, _: np.savez(config["out"], *arrays),
    )
    return ServerAppComponents(strategy=strategy, config=ServerConfig(num_rounds=config["rounds"]))

app = ServerApp(server_fn=server_fn)
""",
    "client": """
import numpy as np
from flwr.client import ClientApp, NumPyClient
from lines import task

class Client(NumPyClient):
    def __init__(self, context):
        self.node = context

    def get_parameters(self, config):
        return [np.ones(3), np.zeros(1)]

    def fit(self, parameters, config):
        w, b, count = task.train(*parameters, config["lr"], config["current_round"], self.node)
        return [w, b], count, {}

    def evaluate(self, parameters, config):
        return task.score(*parameters, self.node)

app = ClientApp(client_fn=lambda context: Client(context).to_client())
""",
}

GENERATIONS = {"messages": MESSAGES, "older": OLDER}


def write_project(folder, generation="messages", edits=None):
    """`edits` maps a piece of any file's text to its replacement."""
    project = folder / "project"
    (project / "lines").mkdir(parents=True)
    files = {f"lines/{name}.py": text for name, text in (GENERATIONS[generation] | {"task": TASK}).items()}
    files["pyproject.toml"] = MANIFEST.format(out=(folder / "final.npz").as_posix())
    for old, new in (edits or {}).items():
        assert any(old in text for text in files.values())
        files = {name: text.replace(old, new) for name, text in files.items()}
    for name, text in files.items():
        (project / name).write_text(text)
    return project


def flower_job(project, app=None, **options):
    app = {"name": "flower", "project": project} | (app or {})
    return Job(**{"rounds": 3, "app": app, "simulation": {"data": project, "clients": 4}} | options)


def tables(clients):
    for index in range(clients):
        x = np.random.default_rng(index).normal(size=(20 + 15 * index, 3))
        yield np.c_[x, np.ones(len(x))], x @ [1.0, -2.0, 0.5] + index


def expected(clients=4, rounds=3, rate=0.1):
    """With one full step a round, FedAvg is gradient descent on the pooled rows. Returns weights and residuals."""
    x, y = map(np.concatenate, zip(*tables(clients), strict=True))
    weights = np.array([1.0, 1.0, 1.0, 0.0])
    for round in range(1, rounds + 1):
        weights -= rate * round * x.T @ (x @ weights - y) / len(y)
    return weights, x @ weights - y


def flowers_weights(folder):
    with np.load(folder / "final.npz") as arrays:
        return np.concatenate(list(arrays.values()))


def run_weights(run):
    arrays = load_file(run / "model.safetensors")
    return np.concatenate(sorted(arrays.values(), key=len, reverse=True))
