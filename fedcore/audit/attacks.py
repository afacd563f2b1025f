"""Scores each canary from the adversary's view alone, and turns scores into guesses. Nothing here sees a coin."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from fedcore.api.sections import Privacy
from fedcore.audit.staging import SPARE
from fedcore.audit.view import ByRound, View, sign_of

GUESSES = {"updates": (0.1, 0.3, 0.7), "steps": (0.3,)}
"""For each attack, the shares of the canaries on which it guesses. They are fixed, and each counts as a test."""

_QUIET = 0.05
"""With fresh noise in each of 8 rounds, the quietest mix of them still has about 0.7 of the mean power."""


def scores(view: View, coordinates: Mapping[str, list[int]], privacy: Privacy) -> dict[str, Tensor]:
    """For each attack, a score for each canary: the higher, the likelier that it was present."""
    count, noise = sum(map(len, coordinates.values())), privacy.noise
    # A change to the weights goes against the gradient.
    direction = 1 if privacy.allows_no_local_step else -1
    found = {attack: torch.zeros(count, dtype=torch.float64) for attack in attacks(noise)}
    uploads = {name: _over_rounds(rounds) for name, rounds in view.uploads.items()}
    for name, own in coordinates.items():
        if not own:
            continue
        seen = uploads[name] if noise == "local" else _over_rounds(view.sums)
        rest = _unexplained(seen, [upload for other, upload in uploads.items() if other != name])
        found["updates"][own] = direction * _in_noises(rest)[own]
        if noise == "local":
            found["steps"][own] = _in_noises(_spread_of_steps(view.steps[name]))[own]
    return found


def attacks(noise: str) -> tuple[str, ...]:
    return ("updates", "steps") if noise == "local" else ("updates",)


def guess(scores: Tensor, share: float) -> tuple[Tensor, Tensor]:
    """The canaries guessed absent, and as many guessed present. On the others the attack abstains."""
    each, order = int(share * len(scores) / 2), scores.argsort(stable=True)
    return order[:each], order[len(order) - each :]


def _over_rounds(rounds: ByRound) -> Tensor:
    """The rounds, added with the canaries' signs; or, if some rounds repeat their noise, so that it drops out."""
    signs = torch.tensor([sign_of(round) for round in rounds], dtype=torch.float64)
    seen = torch.stack(list(rounds.values()))
    powers, mixes = torch.linalg.eigh(seen[:, -SPARE:] @ seen[:, -SPARE:].T)
    quiet = mixes[:, powers < _QUIET * powers.mean()]
    weights: Tensor = quiet @ (quiet.T @ signs)
    return (weights if weights.norm() > 0.5 else signs) @ seen


def _unexplained(seen: Tensor, others: Sequence[Tensor]) -> Tensor:
    """Less what other clients' uploads predict of its noise: a colluder's own share, or any noise that they share."""
    if not others:
        return seen
    known = torch.stack(list(others), dim=1)
    return seen - known @ (known[-SPARE:].pinverse(1e-9) @ seen[-SPARE:])


def _spread_of_steps(rounds: Mapping[int, Sequence[Tensor]]) -> Tensor:
    """If a round's steps share their noise, they differ only where a canary was in some samples and not in others."""
    return torch.stack([torch.stack(list(steps)).var(dim=0, correction=0) for steps in rounds.values()]).sum(dim=0)


def _in_noises(values: Tensor) -> Tensor:
    """On one scale for all clients and runs."""
    return values / values[-SPARE:].square().mean().sqrt().clamp(min=1e-30)
