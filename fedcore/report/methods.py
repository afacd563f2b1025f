"""A paragraph for a paper's methods: the algorithm's sentences, and those that only the run can give."""

from collections.abc import Iterator

from fedcore.report import notation as write
from fedcore.report.records import RunRecord
from fedcore.results.formats import Methods

_NOISE = {
    "local": "Each site added its own noise.",
    "distributed": "Each site added a share of the noise.",
    "central": "The server added the noise, and so saw the totals without it.",
}


def paragraph(run: RunRecord) -> str:
    if not (own := [each.text.strip() for each in run.of_kind(Methods)]):
        return ""
    version = f", version {run.summary.version}" if run.summary.version else ""
    return " ".join([*own, *_sites(run), _sums(run), *_privacy(run), f"The software was fedcore{version}."])


def _sites(run: RunRecord) -> Iterator[str]:
    summary, sites = run.summary, write.count(run.summary.clients, "site")
    if summary.simulated:
        yield f"The analysis simulated a federation of {sites} on one computer, which held all the data."
    else:
        yield f"The analysis ran in a federation of {sites}, which kept their rows and sent figures computed from them."
    sizes = [line.clients for line in run.history if line.status == "updated"]
    if sizes and min(sizes) < summary.clients:
        span = f"{min(sizes):,} to " * (min(sizes) < max(sizes)) + f"{max(sizes):,}"
        yield f"Each round used the figures of {span} of the sites."


def _sums(run: RunRecord) -> str:
    summary = run.summary
    if summary.aggregation != "secure":
        return "The server saw each site's own figures, as there was no secure aggregation."
    totals = f"only totals over {summary.disclosure.smallest_sum or 'several'} or more sites"
    if summary.masks_skipped:
        return f"Secure aggregation, which shows the server {totals}, was simulated without its masks, as they cancel."
    return f"The sites' figures were added by secure aggregation, which shows the server {totals}."


def _privacy(run: RunRecord) -> Iterator[str]:
    if (guarantee := run.summary.guarantee) is None:
        yield "Differential privacy was not used."
    elif guarantee.void:
        yield f"Noise was added, but the results are not differentially private, as {guarantee.void}."
    else:
        yield f"The results are differentially private, with {guarantee.figures()}, every release included."
        yield from filter(None, [_NOISE.get(guarantee.noise), *run.summary.outside.values()])
