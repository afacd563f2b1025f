"""Audits the stroke example as it is and with each planted fault: python -m tests.audit.measure [MODE]..."""

import sys
from functools import partial
from pathlib import Path

import pytest

from fedcore import Job
from fedcore.audit.run import audit
from tests.audit import faults

STROKE = Path(__file__).parents[2] / "examples" / "stroke" / "private.toml"
CANARIES = {"record": 3600, "client": 120}
CASES = {
    "no fault": (1, lambda patch: None),
    "no fault, larger budget": (8, lambda patch: None),
    "no clipping": (1, faults.no_clipping),
    "1/20 of the noise": (1, faults.too_little_noise),
    "1/4 of the noise": (1, partial(faults.too_little_noise, factor=4)),
    "the same noise in every round": (1, faults.noise_reused_across_rounds),
}


def main(modes):
    for mode in modes:
        # The budget is the same over any number of rounds, and two are quick.
        options = {"rounds": 2, "simulation.seeded_noise": True}
        options |= {f"privacy.{key}": value for key, value in faults.MODES[mode].items()}
        for case, (epsilon, plant) in CASES.items():
            job = Job.load(STROKE, options | {"privacy.epsilon": epsilon})
            with pytest.MonkeyPatch.context() as patch:
                plant(patch)
                result = audit(job, CANARIES[job.privacy.unit])
            gap = result.separation
            print(
                f"{mode}, {case}: claimed {epsilon}, measured ≥ {result.lower_bound:.2f} of {result.ceiling:.2f} "
                f"possible; separation {gap.measured:.3g} ± {gap.error:.2g}, allowed {gap.allowed:.3g}",
                flush=True,
            )


if __name__ == "__main__":
    main(sys.argv[1:] or faults.MODES)
