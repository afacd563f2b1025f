"""`check_algorithm`."""

from typing import Any

from fedcore.api.errors import InputError
from fedcore.api.job import Job, checked
from fedcore.api.queries import ClientQuery, LocalTraining
from fedcore.api.sections import Aggregation, Privacy
from fedcore.testing.runs import completed, require_repeatable, results_of
from fedcore.trusted.queries import declared


def check_algorithm(job: Job, data: Any = None, *, private: bool = True) -> None:
    """Runs a job that names the algorithm. `data` is as `simulate` takes it. A few hundred examples will do.

    A secure sum must give what a plain one does, and a resume must change nothing. With `private` it must also run
    under each kind of noise that its queries allow: every sum needs a bound, and no example may affect another's row.
    """
    if not (isinstance(job, Job) and job.algorithm):
        raise TypeError('check_algorithm takes a job with [algorithm], as in check_algorithm(Job.load("job.toml")).')
    exact = checked(job.model_copy(update={"privacy": None, "aggregation": Aggregation()}))
    require_repeatable(job.algorithm, exact, results_of(exact, data), data)
    filled = completed(exact, data)
    for privacy in _modes(filled) if private else ():
        try:
            results_of(checked(filled.model_copy(update={"privacy": privacy})), data)
        except InputError as error:
            raise InputError(f'{error}\nThat was with privacy.noise = "{privacy.noise}".') from error


def _modes(job: Job) -> list[Privacy]:
    """ε is small, so that the sums are far from any that exact data could give."""
    kinds = {type(each.query) for each in declared(job).values()}
    if ClientQuery in kinds:
        return [Privacy(unit="client", noise="distributed")]
    return [Privacy(noise="local"), *[Privacy(noise="distributed")] * (LocalTraining not in kinds)]
