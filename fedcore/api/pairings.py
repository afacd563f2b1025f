"""Which privacy modes go with which other options. Each refusal names the nearest job that works."""

from collections.abc import Iterator

from fedcore.api.sections import Aggregation, Privacy, Train

_CLIPS = (1e-12, 1e12)
"""Far outside these, underflow would shrink the noise or the grid's step, and not the sensitivity."""


def clashes(privacy: Privacy, train: Train, aggregation: Aggregation) -> Iterator[tuple[str, str]]:
    """Each key at fault, and why."""
    if (privacy.unit, privacy.noise) == ("record", "central"):
        yield (
            "privacy.noise",
            'central noise is for unit = "client". For records, noise = "distributed" comes close to it, and does '
            "not ask anyone to trust the server.",
        )
    if (privacy.unit, privacy.noise) == ("client", "local"):
        yield (
            "privacy.noise",
            "local noise that hides a whole client leaves nothing of its update. "
            'Set noise = "distributed", or "central" if the server is trusted.',
        )
    if privacy.noise == "distributed" and aggregation.method != "secure":
        other = "local" if privacy.unit == "record" else "central"
        yield (
            "aggregation.method",
            "distributed noise protects only a sum, and without secure aggregation the server sees each client's "
            f'small share. Set method = "secure", or privacy.noise = "{other}".',
        )
    if privacy.is_pooled_gradient:
        for key in ("steps", "epochs", "batch_size"):
            if getattr(train, key) not in ((None,) if key == "batch_size" else (None, 1)):
                yield (
                    f"train.{key}",
                    "with distributed noise a round is one step on all of a client's rows, since a second local step "
                    f'could cancel earlier noise. Remove {key} and raise rounds, or set privacy.noise = "local".',
                )
    if not _CLIPS[0] <= privacy.clip <= _CLIPS[1]:
        yield "privacy.clip", f"must be between {_CLIPS[0]:g} and {_CLIPS[1]:g}. Try 1, and scale the loss to suit."
    if privacy.unit == "record" and privacy.clip_quantile is not None:
        yield "privacy.clip_quantile", 'adaptive clipping is for unit = "client". Remove it, and set privacy.clip.'
