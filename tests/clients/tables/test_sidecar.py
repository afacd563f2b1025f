import numpy as np
import pytest

from fedcore.api import InputError
from fedcore_clients.tables import read_table
from fedcore_clients.tabular import Tabular

APP = Tabular(label="ill", columns={"age": {"min": 0, "max": 100}, "sex": {"values": [0, 1]}})
CLEAN = "age,sex,ill\n61.125,0,1\n,1,0\n75,,1\n"
OWN = "Alter;Geschlecht;krank\n61.125;1;ja\n999;2;nein\n75;k.A.;JA\n"
SIDECAR = """\
format = 1
missing = ["k.A."]

[reading]
decimal = "."

[columns]
age = { name = "Alter", missing = [999] }
sex = { name = "Geschlecht", codes = { 1 = 0, 2 = 1 } }
ill = { name = "krank", codes = { ja = 1, nein = 0 } }
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def load(table, sidecar=None, app=APP, name="ward.csv.fedcore.toml"):
        (path := tmp_path / "ward.csv").write_text(table)
        if sidecar is not None:
            (tmp_path / name).write_bytes(sidecar.encode() if isinstance(sidecar, str) else sidecar)
        return app.load(path)

    return load


def assert_same(one, other):
    for left, right in zip(one.examples.tensors, other.examples.tensors, strict=True):
        np.testing.assert_array_equal(left, right)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_table_in_its_own_names_and_codes_reads_as_the_clean_one(load, encoding):
    assert_same(load(CLEAN), load(OWN, SIDECAR.replace("\n", "\r\n").encode(encoding)))


def test_every_renaming_recoding_and_mark_is_counted(load):
    notes = "\n".join(load(OWN, SIDECAR).notes)
    for part in ('"Alter" as "age"', 'recoded 2 of 3 cells in "sex"', '"999" in age (1)', '"k.A." in sex (1)'):
        assert part in notes


def test_two_columns_can_swap_names(load):
    assert_same(load(CLEAN), load(CLEAN.replace("age,sex", "sex,age"), 'columns = { age = "sex", sex = "age" }'))


def test_the_owners_settings_and_marks_win_over_the_jobs(load):
    app = Tabular(label="ill", columns=APP.columns, reading={"decimal": ",", "header": 9})
    data = load(CLEAN, 'columns.sex.missing = [1]\n[reading]\ndecimal = "."\nheader = 1', app)
    np.testing.assert_array_equal(data.examples.tensors[0], [[61.125, 0], [np.nan, np.nan], [75, np.nan]])


def test_an_entry_that_no_column_uses_is_pointed_out(load):
    assert 'no use here for "sx"' in load(CLEAN, "columns.sx.codes = { 1 = 0 }").notes[0]


def test_a_bad_cell_is_placed_by_the_tables_own_column_name(load):
    with pytest.raises(InputError, match=r'line 4, column "Alter" \(the job\'s "age"\): "7O"'):
        load(OWN.replace("75", "7O"), SIDECAR)


@pytest.mark.parametrize(
    ("table", "blank", "answer"),
    [
        (CLEAN.replace("age", "Alter"), "ITS NAME IN THE TABLE", "Alter"),
        (CLEAN.replace(",1,0", ',"m ""1""",0'), "THE JOB'S VALUE", "1"),
        (CLEAN.replace("75", ">70").replace("\n,", "\nn.d.,"), "NUMBER", "75"),
        (CLEAN + "Total,,\n", "...", "1"),
    ],
    ids=["name", "code", "limit and mark", "setting"],
)
def test_a_message_gives_the_sidecar_that_then_cures_it(load, table, blank, answer):
    clean = load(CLEAN)
    with pytest.raises(InputError) as error:
        load(table)
    sidecar = str(error.value).partition("ward.csv.fedcore.toml:\n")[2]
    assert_same(clean, load(table, sidecar.replace(blank, answer)))


def test_the_owners_footer_skips_even_what_looks_like_data(load):
    assert_same(load(CLEAN), load(CLEAN + "68,1,1\n", "[reading]\nfooter = 1"))


def test_predictions_name_the_patient_if_the_table_does(load, tmp_path):
    app = Tabular(label="ill", patient="id", columns=APP.columns)
    load("Nr,age,sex,ill\n007,61,0,1\n,,,\n P2 ,75,1,0\n", 'columns.id = "Nr"', app)
    assert app.predict(app.model(), tmp_path / "ward.csv")[0] == {"id": ["007", "P2"], "prediction": [0.5, 0.5]}
    load(CLEAN)
    assert list(app.predict(app.model(), tmp_path / "ward.csv")[0]) == ["prediction"]


@pytest.mark.parametrize(
    ("sidecar", "message"),
    [
        ("format = 2", "format 1 only"),
        ("a." * 60 + "a = 1", "over 50 parts"),
        ("[" + "'a b' . \"c\"." * 30 + "a]", "over 50 parts"),
        ("colums = {}", 'Did you mean "columns"'),
        ("columns.age = 3", "columns.age: write"),
        ('missing = "x"', "must be a list"),
        ("columns.sex = { codes = { 9 = 1 }, missing = [9] }", "listed twice"),
        ("[columns]\nage = Alter", "not valid TOML.*line 2"),
        ('missing = ["ü"]'.encode("cp1252"), "line 1: this is not UTF-8"),
    ],
)
def test_a_mistake_in_a_sidecar_is_refused(load, sidecar, message):
    with pytest.raises(InputError, match=rf"^ward\.csv\.fedcore\.toml.*{message}"):
        load(CLEAN, sidecar)


@pytest.mark.parametrize("name", ["ward.fedcore.toml", "ward.csv.fedcore.toml.txt"])
def test_a_sidecar_under_nearly_the_right_name_is_not_ignored(load, name):
    with pytest.raises(InputError, match=r"Rename it to ward\.csv\.fedcore\.toml"):
        load(CLEAN, SIDECAR, name=name)


def test_a_link_to_a_table_finds_its_sidecar(load, tmp_path):
    data = load(OWN, SIDECAR)
    (link := tmp_path / "latest.csv").symlink_to("ward.csv")
    assert_same(data, APP.load(link))


def test_a_table_read_whole_has_the_jobs_names(load, tmp_path):
    load(OWN, SIDECAR)
    assert list(read_table(tmp_path / "ward.csv", ["ill"], everything=True).columns) == ["age", "sex", "ill"]
