import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from fedcore import ClientApp, Job, simulate
from fedcore.api import RunError

DATA = [TensorDataset(torch.ones(4, 1), torch.full((4,), float(target))) for target in range(3)]


class Exporting(ClientApp):
    fails: bool = False

    def model(self):
        return nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1))

    def loss(self, outputs, targets):
        return (outputs[:, 0] - targets) ** 2

    def export(self, model, folder):
        assert not any(folder.iterdir())
        (folder / "bias").write_text(str(model[1].bias.item()))
        if self.fails:
            raise KeyError("half done")


def job(rounds=1, fails=False, **options):
    return Job(app=Exporting(test_fraction=0, fails=fails), rounds=rounds, aggregation={"method": "mean"}, **options)


def test_more_rounds_replace_the_export(tmp_path):
    for rounds in (1, 2):
        run = simulate(job(rounds), data=DATA, out=tmp_path, resume=True)
        assert float((tmp_path / "export/bias").read_text()) == run.model[1].bias.item()


def test_an_export_that_fails_leaves_the_model_and_no_part_of_itself(tmp_path):
    with pytest.raises(RunError, match=r"The model is saved, but .* Exporting.export: raised KeyError"):
        simulate(job(fails=True), data=DATA, out=tmp_path)
    assert (tmp_path / "model.safetensors").exists() and not list(tmp_path.glob("export*"))


def test_where_clients_keep_layers_only_their_own_models_are_exported(tmp_path):
    run = simulate(job(personal={"layers": ["1"]}), data=DATA, out=tmp_path)
    assert not (tmp_path / "export").exists()
    exported = float((tmp_path / "personal/client-2/export/bias").read_text())
    assert exported == run.personal_model("client-2")[1].bias.item()
