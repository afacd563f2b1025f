"""Finds columns that all but give away the label, as one recorded after the outcome does."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

_FEWEST_ROWS, _MOST_ROWS = 30, 20_000
_BINS = 20


def gives_away(feature: Floats, is_number: bool, label: Floats, label_is_number: bool) -> bool:
    """Both hold a number or a category's index for each row, or NaN."""
    rows = np.flatnonzero(~np.isnan(label))
    rows = rows[:: len(rows) // _MOST_ROWS + 1]
    feature, label = feature[rows], label[rows]
    if len(rows) < _FEWEST_ROWS or label.min() == label.max():
        return False
    known = ~np.isnan(feature)
    if is_number and known.sum() >= _FEWEST_ROWS:
        if _orders(_ranks(feature[known]), label[known], label_is_number):
            return True
        if len(np.unique(feature[known])) > _BINS:
            feature[known] = _ranks(feature[known]) * _BINS // known.sum()
    # Being empty is a group too: a cause of death is filled in only for those who died.
    groups = np.unique(np.where(known, feature, np.inf), return_inverse=True)[1]
    if label_is_number:
        return _explained(groups, _ranks(label)) >= 0.95
    classes, sizes = np.unique(label, return_counts=True)
    large = classes[sizes >= max(5, len(label) / 2 / len(classes))]
    return any(_explained(groups, (label == each).astype(float)) >= 0.9 for each in large)


def _orders(ranks: Floats, label: Floats, label_is_number: bool) -> bool:
    """By Spearman's correlation, or for two classes by the AUROC."""
    if ranks.min() == ranks.max() or label.min() == label.max():
        return False
    if label_is_number:
        return bool(abs(np.corrcoef(ranks, _ranks(label))[0, 1]) >= 0.98)
    last = label == label.max()
    if len(np.unique(label)) > 2 or min(last.sum(), (~last).sum()) < 5:
        return False
    return bool(abs(ranks[last].mean() - ranks[~last].mean()) / len(ranks) >= 0.49)


def _explained(groups: NDArray[np.intp], targets: Floats) -> float:
    """The share of the targets' variance that the groups' means explain, less what so many groups do by chance."""
    sizes = np.bincount(groups)
    if len(sizes) > len(groups) / 3:
        return 0.0
    means = np.bincount(groups, targets) / sizes
    within = ((targets - means[groups]) ** 2).sum() / (len(groups) - len(sizes))
    return float(1 - within / targets.var(ddof=1))


def _ranks(values: Floats) -> Floats:
    """From 0, with ties sharing their mean rank."""
    _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
    return np.asarray((counts.cumsum() - (counts + 1) / 2)[inverse], np.float64)
