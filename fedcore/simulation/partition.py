"""Deals one data set to made-up clients."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from fedcore.api.errors import InputError
from fedcore.api.job import Job
from fedcore.api.randomness import derive_seed
from fedcore.api.sections import Simulation
from fedcore.training.examples import Examples, Split

CLIENTS = 5
_QUANTILES = 10
_DRAWS = 100
_DRAWN_CLIENTS = 100
_DRAWN_LABELS = 25

Indices = NDArray[np.int64]


def deal(examples: Examples, options: Simulation, seed: int) -> dict[str, Examples]:
    """A person's examples go to one client together."""
    units, clients = examples.by_unit, options.clients or CLIENTS
    if len(units) < clients:
        raise InputError(
            f"{options.data or 'data'}: {len(units)} rows cannot fill {clients} clients.\nLower simulation.clients."
        )
    random = np.random.default_rng(derive_seed(seed, "partition"))
    order = random.permutation(len(units))
    if options.partition in (None, "iid"):
        hands = np.array_split(order, clients)
    else:
        labels, _ = _labels(examples.select(torch.tensor([units[unit][0] for unit in order])))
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


def describe(job: Job, clients: Mapping[str, Split]) -> dict[str, Any]:
    """For the summary of a run that asks for a partition: labels by client. The counts are exact, even under DP.

    Clients are ordered by their commonest label. Past a number that can be drawn they are thinned evenly, and the
    rarest labels are counted together.
    """
    if job.task != "train" or job.simulation is None or job.simulation.partition is None:
        return {}
    hands = [torch.cat([data.train.rows, data.test.rows]) for data in clients.values()]
    source, *others = (data.train.source for data in clients.values())
    if any(other is not source for other in others):
        return {}  # The caller gave each client its own data, so nothing was dealt.
    labels, names = _labels(Examples(source, torch.cat(hands)))
    sizes = np.array([len(hand) for hand in hands])
    by_client = np.split(labels, sizes.cumsum()[:-1])
    commonest = [np.bincount(own, minlength=1).argmax() for own in by_client]
    skews = [np.mean(own == label) if len(own) else 0.0 for own, label in zip(by_client, commonest, strict=True)]
    order = np.lexsort((np.negative(skews), commonest))
    drawn = order[np.linspace(0, len(order) - 1, min(len(order), _DRAWN_CLIENTS)).round().astype(int)]
    totals = np.bincount(labels)
    kept = np.sort(np.argsort(-totals, kind="stable")[:_DRAWN_LABELS])
    picture = {
        "labels": [names[label] for label in kept],
        "more_labels": len(totals) - len(kept),
        "counts": [np.bincount(by_client[client], minlength=len(totals))[kept].tolist() for client in drawn],
        "rows": sizes[drawn].tolist(),
        "fewest_rows": int(sizes.min()),
        "most_rows": int(sizes.max()),
        "commonest_share": float(np.median(skews)),
        "commonest_share_pooled": float(totals.max() / totals.sum()),
    }
    return {"partition": picture}


def _labels(examples: Examples) -> tuple[Indices, list[str]]:
    """Each example's class, or the decile of a continuous target, and the names of those."""
    targets = torch.cat([targets.reshape(len(targets), -1)[:, 0] for _, targets in examples.batches(1024)])
    values, labels = targets.unique(return_inverse=True)
    if targets.is_floating_point() and len(values) > _QUANTILES:
        labels, ranks = labels * _QUANTILES // len(values), torch.arange(len(values)) * _QUANTILES // len(values)
        names = ["{:.3g} to {:.3g}".format(*values[ranks == rank][[0, -1]].tolist()) for rank in range(_QUANTILES)]
    else:
        names = [f"{value:.9g}" for value in values.tolist()]
    return np.asarray(labels, dtype=np.int64), names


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
