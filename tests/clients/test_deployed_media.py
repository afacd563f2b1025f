"""Images and text on deployed clients, from the drafted schema to the end of a DP run."""

import pytest

from tests.clients.images.samples import bars, save
from tests.clients.language.samples import TINY, write
from tests.support.deployment import Federation


def images(path):
    for number, image in enumerate(bars(12)[0]):
        save(path / ("across", "down")[number % 2] / f"patient {number // 4}" / f"{number}.png", image)
    (path / "down" / "patient 0" / "cut.png").write_bytes(b"\x89PNG")
    return path


def text(path):
    path.write_bytes(b"zero\0 and \xff\n" + write(path).read_bytes())
    return path


# The clients here are threads, and one can undo the filter with which another hides this warning of torch's.
@pytest.mark.filterwarnings("ignore:Full backward hook is firing")
@pytest.mark.parametrize(
    ("write_data", "app", "unit"),
    [
        (images, {"name": "images", "classes": ["across", "down"], "size": 16, "channels": 1}, "patient's folder"),
        (text, {"name": "language", "record": "line", **TINY}, "line"),
    ],
    ids=["images", "text"],
)
def test_a_bad_record_is_left_out_of_a_dp_run_and_the_ledger_holds_the_owners_unit(tmp_path, write_data, app, unit):
    with Federation(tmp_path) as federation:
        with federation.listening():
            for name in "abc":
                federation.join(name, data=write_data(tmp_path / f"{name}-data"), max_epsilon=3)
        job = federation.job(app=app, rounds=1, privacy={"epsilon": 1}, train={"steps": 1})
        server, clients = federation.serve(job), federation.attend(*"abc")
        assert server.result()["status"] == "completed"
        for client in clients:
            client.result()
        home = federation.client("a")
        assert home.ledger(home.policy()).statement()["record"] == unit
        assert "left out 1 " in (home.path / "data-notes.txt").read_text()
