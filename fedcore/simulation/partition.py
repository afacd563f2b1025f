"""Deals one data set to made-up clients."""

import numpy as np
import torch
from numpy.typing import NDArray

from fedcore.api.errors import InputError
from fedcore.api.randomness import derive_seed
from fedcore.api.sections import Simulation
from fedcore.training.examples import Examples

CLIENTS = 5
_QUANTILES = 10
_DRAWS = 100

Indices = NDArray[np.int64]


def deal(examples: Examples, options: Simulation, seed: int) -> dict[str, Examples]:
    """A person's examples go to one client together."""
    units, clients = examples.by_unit, options.clients or CLIENTS
    if len(units) < clients:
        raise InputError(f"{options.data}: {len(units)} rows cannot fill {clients} clients.\nLower simulation.clients.")
    random = np.random.default_rng(derive_seed(seed, "partition"))
    order = random.permutation(len(units))
    if options.partition in (None, "iid"):
        hands = np.array_split(order, clients)
    else:
        labels = _labels(examples.select(torch.tensor([units[unit][0] for unit in order])))
        if options.partition == "shards":
            positions = _shards(labels, clients, random)
        else:
            positions = _dirichlet(labels, clients, options.alpha, random)
        hands = [order[hand] for hand in positions]
    return {
        f"client-{number:0{len(str(clients))}}": examples.select(
            torch.tensor(sorted(position for unit in hand for position in units[unit]), dtype=torch.int64)
        )
        for number, hand in enumerate(hands, 1)
    }


def _labels(examples: Examples) -> Indices:
    """Each example's class, or the decile of a continuous target."""
    targets = torch.cat([targets.reshape(len(targets), -1)[:, 0] for _, targets in examples.batches(1024)])
    values, labels = targets.unique(return_inverse=True)
    if targets.is_floating_point() and len(values) > _QUANTILES:
        labels = labels * _QUANTILES // len(values)
    return np.asarray(labels, dtype=np.int64)


def _shards(labels: Indices, clients: int, random: np.random.Generator) -> list[Indices]:
    """Two runs of the label-sorted data for each client (McMahan et al., 2017)."""
    shards = np.array_split(np.argsort(labels, kind="stable"), 2 * clients)
    return [np.concatenate([shards[a], shards[b]]) for a, b in random.permutation(2 * clients).reshape(-1, 2)]


def _dirichlet(labels: Indices, clients: int, alpha: float, random: np.random.Generator) -> list[Indices]:
    """Each class is divided in proportions drawn from Dirichlet(α). Draws that starve a client are redone a while."""
    classes = [np.flatnonzero(labels == label) for label in np.unique(labels)]
    fair = max(min(10, len(labels) // (2 * clients)), 1)
    best: list[Indices] = []
    for _ in range(_DRAWS):
        cuts = [(random.dirichlet([alpha] * clients).cumsum()[:-1] * len(members)).astype(int) for members in classes]
        pieces = [np.split(members, cut) for members, cut in zip(classes, cuts, strict=True)]
        hands = [np.concatenate(hand) for hand in zip(*pieces, strict=True)]
        if not best or min(map(len, hands)) > min(map(len, best)):
            best = hands
        if min(map(len, best)) >= fair:
            break
    return best
