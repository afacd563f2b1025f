"""benchmarks/flamby.py has FLamby's splits, and beats its published federated results."""

import runpy

import pytest

from tests.docs.test_examples import DATA, ROOT


@pytest.mark.parametrize(("name", "sizes", "least"), [("heart", [486, 254], 0.78), ("tcga_brca", [866, 222], 0.83)])
def test_the_defaults_reach_the_target(name, sizes, least):
    if not (DATA / name).exists():
        pytest.skip(f"{DATA / name} is absent. Get it as docs/benchmarks.md says, and set FEDCORE_DATA.")
    benchmark = runpy.run_path(str(ROOT / "benchmarks" / "flamby.py"))
    task = benchmark["TASKS"][name](DATA / name)
    assert task.table["test"].value_counts().tolist() == sizes
    assert benchmark["run"](task, 0, aggregation={"method": "mean"}) >= least
