import gc
import json
import logging
import statistics

import pytest
import torch

from fedcore import Job, simulate
from fedcore.api import InputError, RunError
from fedcore.api.sections import Aggregation, Privacy
from fedcore.simulation import population
from fedcore.simulation.run import run
from fedcore.storage.journal import Progress
from fedcore_strategies import FedAdam
from tests.support.toy import Toy, toy_job


def test_the_run_folder_holds_what_simulate_returns(tmp_path):
    result = simulate(toy_job(tmp_path), out=tmp_path / "run")
    summary = json.loads((tmp_path / "run/summary.json").read_text())
    assert summary == result.summary
    assert [summary[key] for key in ("format", "status", "rounds", "privacy")] == [1, "completed", 3, None]
    assert min(summary["traffic"]["bytes_up"], summary["traffic"]["bytes_down"]) > 0
    assert list(map(json.loads, (tmp_path / "run/metrics.jsonl").read_text().splitlines())) == result.history


def test_the_seed_alone_fixes_the_model_and_the_callers_generator_is_left_alone(tmp_path):
    first = simulate(toy_job(tmp_path))
    torch.rand(1)
    before = torch.get_rng_state()
    assert simulate(toy_job(tmp_path)).history == first.history != simulate(toy_job(tmp_path, seed=1)).history
    assert torch.equal(torch.get_rng_state(), before)


def test_noise_is_fresh_unless_seeded_and_a_seeded_run_is_marked(tmp_path):
    def twice(seeded):
        job = toy_job(tmp_path, rounds=1, privacy={}, simulation={"seeded_noise": seeded})
        first, second = simulate(job), simulate(job)
        return torch.equal(first.model.weight, second.model.weight), "not_private" in first.summary

    assert twice(False) == (False, False)
    assert twice(True) == (True, True)


def test_memory_is_flat_over_200_rounds(tmp_path):
    counts = {}

    class Census(Progress):
        def rounds(self, done, total, line):
            if done in (20, 200):
                gc.collect()
                objects = gc.get_objects()
                counts[done] = len(objects), sum(type(each) is torch.Tensor for each in objects)

    job = toy_job(tmp_path, [8] * 3, rounds=200, strategy=FedAdam(), app=Toy(test_fraction=0))
    run(job, None, False, False, Census())
    assert counts[200][1] <= counts[20][1]
    # Each round leaves its line of history.
    assert counts[200][0] - counts[20][0] <= 3 * 180


def test_a_hopeless_round_tells_its_story_once(tmp_path, caplog):
    with caplog.at_level(logging.INFO, "fedcore"), pytest.raises(RunError, match=r"lower train\.lr"):
        simulate(toy_job(tmp_path, app=Toy(test_fraction=0), train={"lr": 1e30}))
    assert caplog.text.count("Trying again") <= 1


def test_baselines_match_runs_made_by_hand_on_the_same_test_rows(tmp_path):
    job = toy_job(tmp_path)
    result = simulate(job, baselines=True)
    tests = [data.test.batch(torch.arange(len(data.test))) for data in population.load(job).values()]
    inputs, targets = map(torch.cat, zip(*tests, strict=True))

    def loss(model):
        return ((model(inputs)[:, 0] - targets) ** 2 / 2).mean().item()

    alone = {}
    for name, path in job.simulation.files.items():
        options = {"cohort": {"min_size": 1}, "aggregation": {"method": "mean"}, "simulation": {"files": {name: path}}}
        alone[name] = loss(simulate(Job(app=Toy(), rounds=3, **options)).model)
    baselines = result.summary["baselines"]
    assert {name: scores["loss"] for name, scores in baselines["alone_by_client"].items()} == pytest.approx(alone)
    assert baselines["alone"]["loss"] == pytest.approx(statistics.mean(alone.values()))
    assert baselines["federated"]["loss"] == pytest.approx(loss(result.model))
    assert baselines["pooled"]["loss"] < min(alone.values())


def test_the_baseline_without_dp_is_the_job_without_its_privacy_table(tmp_path):
    baselines = simulate(toy_job(tmp_path, privacy={}), baselines=True).summary["baselines"]
    assert baselines["federated_without_dp"] == pytest.approx(simulate(toy_job(tmp_path)).metrics, rel=1e-5)


def test_baselines_without_test_rows_are_refused_before_training(tmp_path):
    with pytest.raises(InputError, match="no test rows"):
        simulate(toy_job(tmp_path, app=Toy(test_fraction=0)), out=tmp_path / "run", baselines=True)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("update", "message"),
    [
        ({"privacy": Privacy(noise="distributed"), "aggregation": Aggregation(method="mean")}, "job: aggregation"),
        ({"privacy": {"noise": "central"}}, "job: privacy.noise"),
        ({"privacy": Privacy().model_copy(update={"delta": 0.5})}, "job.privacy: delta: 0.5 will not do"),
        ({"privcy": Privacy()}, 'Did you mean "privacy"'),
        ({"app": Toy().model_copy(update={"hiden": 3})}, 'job.app: hiden: unknown key. Did you mean "hidden"'),
    ],
)
def test_a_copied_job_is_checked_before_it_runs(tmp_path, update, message):
    with pytest.raises(InputError, match=message):
        simulate(toy_job(tmp_path).model_copy(update=update), out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_sound_copy_runs_as_the_job_built_with_the_same_options(tmp_path):
    options = {"rounds": 2, "cohort": {"size": 3}, "strategy": {"name": "fedprox", "mu": 0.5}}
    assert (
        simulate(toy_job(tmp_path).model_copy(update=options)).history == simulate(toy_job(tmp_path, **options)).history
    )
