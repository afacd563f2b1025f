"""`check_app`."""

from pathlib import Path
from typing import Any

import torch

from fedcore.api.app import ClientApp
from fedcore.api.errors import PluginError
from fedcore.api.job import Job
from fedcore.simulation import population
from fedcore.testing.runs import completed, require_repeatable, results_of
from fedcore.testing.values import difference
from fedcore.training.weights import build_model


def check_app(app: ClientApp, data: Any) -> None:
    """Trains the app for three rounds. `data` is a path, which is dealt to three clients, or as `simulate` takes it.

    `model` and `load` must give the same each time. A secure sum must give what a plain one does, and a resume must
    change nothing. A hundred examples will do.
    """
    if not isinstance(app, ClientApp):
        raise TypeError("check_app takes a client app object, as in check_app(MyApp(), path).")
    options: dict[str, Any] = {"app": app, "rounds": 3}
    if isinstance(data, str | Path):
        options["simulation"], data = {"data": data, "clients": 3}, None
    job = Job.model_validate(options)
    _require_pure(completed(job, data), data)
    require_repeatable(app, job, results_of(job, data), data)


def _require_pure(job: Job, data: Any) -> None:
    # The first model comes before any data, as it does on a server.
    first = build_model(job.app, job.seed)
    with torch.random.fork_rng(devices=[]):
        if len({population.fingerprint(population.load(job, data)) for _ in range(2)}) > 1:
            problem = "is not pure: the same data gave other examples, or another order, the second time."
            raise PluginError(
                job.app, "load", f"{problem}\nShuffle nothing, and give any augmentation as Data(augment=...)."
            )
    if place := difference({"model": first.state_dict()}, {"model": build_model(job.app, job.seed).state_dict()}):
        cure = "Draw first weights with torch, which fedcore seeds, and use nothing that `load` has seen."
        raise PluginError(job.app, "model", f"is not pure: {place} differs for the same seed.\n{cure}")
