"""Private. A client's examples: taking them from its app, batches of them, and their split into two sides."""

from fedcore.trusted.examples.loading import load, unpack
from fedcore.trusted.examples.rows import Examples, Split, Traits, contents, contents_of, nothing, pooled
from fedcore.trusted.examples.splitting import SPLIT_VERSION, folds, pin, scorable, split, split_each

__all__ = [
    "SPLIT_VERSION",
    "Examples",
    "Split",
    "Traits",
    "contents",
    "contents_of",
    "folds",
    "load",
    "nothing",
    "pin",
    "pooled",
    "scorable",
    "split",
    "split_each",
    "unpack",
]
