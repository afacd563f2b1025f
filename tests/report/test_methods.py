"""What the report says of partitions, robust aggregation, personal models and the best round."""

import re
from collections import Counter

import pytest
import torch
from torch.utils.data import TensorDataset

from fedcore import Job, simulate
from fedcore.report import write_comparison, write_report
from fedcore.simulation import partition, population
from tests.report.study import SCRIPT, Page, copy, summary
from tests.support.toy import Toy, toy_job


def dealt(labels, min_cell=0, **simulation):
    job = Job(stats={"min_cell": min_cell}, app=Toy(), simulation=simulation)
    clients = population.load(job, TensorDataset(torch.zeros(len(labels), 4), labels))
    return clients, partition.describe(job, clients)


def test_the_counts_are_those_of_each_clients_training_and_test_rows():
    labels = torch.arange(300) % 3 * 2
    clients, described = dealt(labels, partition="dirichlet", clients=6)
    held = [Counter(labels[torch.cat([data.train.rows, data.test.rows])].tolist()) for data in clients.values()]
    assert described["partition"]["labels"] == ["0", "2", "4"]
    assert sorted(described["partition"]["counts"]) == sorted([each[0], each[2], each[4]] for each in held)
    assert dealt(labels, clients=6)[1] == {}


def test_a_label_or_a_cell_of_few_patients_is_in_no_count_of_the_partition():
    labels = torch.arange(300) % 3 * 2
    labels[:3] = 7
    clients, described = dealt(labels, 5, partition="dirichlet", clients=6)
    held = [Counter(labels[torch.cat([data.train.rows, data.test.rows])].tolist()) for data in clients.values()]
    expected = [[each[label] * (each[label] >= 5) for label in (0, 2, 4)] for each in held]
    picture = described["partition"]
    assert (picture["labels"], picture["more_labels"]) == (["0", "2", "4"], 0) and sum(map(sum, expected)) < 297
    assert sorted(picture["counts"]) == sorted(expected) and picture["rows"] == list(map(sum, picture["counts"]))


def test_a_continuous_target_is_counted_by_tenths():
    picture = dealt(torch.arange(100.0), partition="iid")[1]["partition"]
    assert picture["labels"][::9] == ["under 10", "90 and over"]
    assert torch.tensor(picture["counts"]).sum(0).tolist() == [10] * 10


def test_a_thousand_clients_and_a_hundred_labels_make_a_small_picture(plain, tmp_path):
    _, described = dealt(torch.arange(4000) % 100, partition="shards", clients=1000)
    report = write_report(copy(plain, tmp_path / "run", clients=1000, **described))
    assert "100 of the 1,000 clients are drawn" in Page(report).text and "75 more" in Page(report).text
    assert report.stat().st_size < (plain / "report.html").stat().st_size + 30_000
    assert "ε does not cover" not in Page(report).text


def test_the_shade_is_the_labels_share_and_under_dp_the_picture_is_outside_the_guarantee(private, tmp_path):
    picture = dealt(torch.arange(40) % 2, partition="iid")[1]["partition"]
    picture |= {"labels": [SCRIPT, "b"], "counts": [[10, 0], [1, 9]], "rows": [10, 10]}
    report = write_report(copy(private, tmp_path / "run", partition=picture, baselines=None))
    html, page = report.read_text(encoding="utf-8"), Page(report)
    legend = dict(re.findall(r'fill="(#\w+)" stroke="#8b96a0"/></svg>([^<]+)', html))
    cells = [(int(client), legend[shade]) for shade, client in re.findall(r'fill="(#\w+)" d="M(\d+) 0h1', html)]
    assert cells == [(0, "to 100%"), (1, "to 15%"), (1, "to 100%")]
    assert "as a whole. The picture of the partition counts labels exactly" in page.text
    assert SCRIPT in page.text and "script" not in page.tags


@pytest.fixture(scope="module")
def eventful(tmp_path_factory):
    folder = tmp_path_factory.mktemp("eventful")
    job = toy_job(
        folder,
        (30,) * 5,
        rounds=50,
        aggregation={"method": "median"},
        personal={"fine_tune": 1},
        evaluation={"patience": 1, "keep": "best", "maximize": "loss"},
        simulation={"faulty": 0.2},
    )
    simulate(job, out=folder / "run")
    return folder / "run"


def test_a_median_is_not_called_an_average_and_faulty_clients_are_named(eventful):
    text = Page(eventful).text
    assert "takes the median" in text and "averages the changes" not in text and "does not stop small" in text
    assert f"{summary(eventful)['faulty_clients'][0]} sent false updates" in text


def test_the_kept_round_and_the_early_end_are_told(eventful, plain, tmp_path):
    text = Page(eventful).text
    assert "in 2 rounds. They ended early" in text and "The model is that of round 1," in text
    assert "Best round kept: A." in Page(write_comparison([eventful, plain], tmp_path / "both.html")).text


def test_personal_scores_are_set_apart_from_the_shared_models(eventful, tmp_path):
    scores, page = summary(eventful)["metrics"], Page(eventful)
    assert page.row("Loss")[0] == f"{scores['loss']:.3f}"
    assert page.row("Loss (personal models)")[0] == f"{scores['personal_loss']:.3f}"
    assert "Test rows, personal models" in page.text

    simulate(toy_job(tmp_path, personal={"layers": ["bias"]}, rounds=1), out=tmp_path / "run")
    text = Page(tmp_path / "run").text
    assert "trained the shared layers of a model" in text and "the personal models' Loss is" in text


def test_a_strategys_measures_are_drawn_by_round(plain, tmp_path):
    lines = (run := copy(plain, tmp_path / "run")) / "metrics.jsonl"
    lines.write_text(lines.read_text().replace('"measures": {}', '"measures": {"<b>drift": 0.5}'))
    page = Page(write_report(run))
    assert "<b>drift" in page.text and page.tags.count("figure") == Page(plain).tags.count("figure") + 1
