"""Small algorithms on the toy data, and the same data for NumPy."""

import numpy as np
import torch

from fedcore import simulate
from fedcore.api import Algorithm, Outer, Query, State, Total
from tests.support.toy import WIDTH, Toy, toy_job, toy_rows

ROWS = (12, 20, 16)


def pooled(rows=ROWS):
    """All the clients' inputs and targets, in float64."""
    clients = [toy_rows(count, seed) for seed, count in enumerate(rows)]
    return [np.concatenate([client[key].double().numpy() for client in clients]) for key in ("inputs", "targets")]


def job_of(folder, algorithm, clients=ROWS, **options):
    """Its sums are in memory, unless the options ask for masks."""
    simulation = {"masks": False, "seeded_noise": "privacy" in options} | options.pop("simulation", {})
    return toy_job(folder, clients, algorithm=algorithm, simulation=simulation, **options)


def variant(base, **hooks):
    """A subclass of the same name with these hooks, as an object."""
    return type(base.__name__, (base,), {"__module__": __name__, **hooks})()


def count(given, inputs, targets):
    return {"n": torch.ones(len(inputs))}


def counting(**options):
    return Query(count, {"n": Total(bound=1.0)}, **options)


def asking(queries, **hooks):
    """An algorithm with these queries, and a list that gathers each query's name and totals as it is answered."""
    seen = []

    def update(self, state, query, totals):
        seen.append((query, totals))
        return state

    return variant(Algorithm, queries=lambda self: queries, update=update, **hooks), seen


def totals_of(folder, query, clients=ROWS, **options):
    algorithm, seen = asking({"only": query})
    simulate(job_of(folder, algorithm, clients, **{"rounds": 1, "app": Toy(test_fraction=0)} | options))
    [(_, totals)] = seen
    return totals


class Halving(Algorithm):
    """Each round goes half the way to the inputs' mean, so after r rounds the centre is (1 − 2⁻ʳ) × that mean."""

    def queries(self):
        return {"step": Query(self.offsets, {"offset": Total(size=WIDTH, bound=5.0)})}

    def init(self, start):
        return State(start or {"centre": torch.zeros(WIDTH, dtype=torch.float64)})

    def offsets(self, given, inputs, targets):
        return {"offset": inputs - given.model["centre"]}

    def update(self, state, query, totals):
        move = totals.sums["offset"] / totals.rows / 2
        return State({"centre": state.model["centre"] + move}, measures={"moved": move.norm()})


class LeastSquares(Algorithm):
    """The normal equations, in one round. It has no `init`, so there is no model before that."""

    def queries(self):
        return {"fit": Query(self.products, {"xx": Total(size=WIDTH**2, bound=9), "xy": Total(size=WIDTH, bound=9)})}

    def products(self, given, inputs, targets):
        return {"xx": Outer(inputs, inputs), "xy": inputs.double() * targets[:, None]}

    def update(self, state, query, totals):
        return State({"beta": torch.linalg.solve(totals.sums["xx"].reshape(WIDTH, -1), totals.sums["xy"])})

    def predict(self, model, inputs):
        return {"prediction": (fitted := inputs.double() @ model["beta"]), "is_high": fitted > 0}

    def metrics(self, private):
        return {"mse": Total(lambda columns, targets: (columns["prediction"] - targets) ** 2, bound=4.0)}
