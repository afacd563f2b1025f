import subprocess
import sys
import tomllib

import numpy as np
import pandas as pd
import pytest
from pydantic import ValidationError

from fedcore.api import InputError, Schema
from fedcore_clients.schemas.table import TableSchema
from fedcore_clients.tabular import Tabular
from tests.clients.tables.test_files import CLEAN, COLUMNS, EXPECTED, ROWS, SAVED, workbook

WARD = "id,sex,age,died\n" + "".join(f"P{n // 2},{'FM'[n % 2]},{40 + n},{n % 2}\n" for n in range(20))
JOB = {"label": "died", "columns": {"sex": {"values": ["F", "M"]}, "age": {"min": 0, "max": 100}}}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "ward"


@pytest.fixture
def draft(path):
    def draft(contents, **given):
        path.write_bytes(contents.encode() if isinstance(contents, str) else contents)
        draft.text, notes = TableSchema.draft(path, given)
        draft.notes = "\n".join(notes)
        return TableSchema(**tomllib.loads(draft.text))

    return draft


def load(schema, path, private=True, **job):
    return Tabular(**JOB | job).bind(schema, private).load(path)


def inputs(data):
    return data.examples.tensors[0].tolist()


def features(schema, path, private):
    """The columns of CLEAN, with `age` as the label."""
    x, y = load(schema, path, private, label="age", objective="regression", columns=COLUMNS).examples.tensors
    return np.column_stack([y, x])


@pytest.mark.parametrize("private", [True, False])
@pytest.mark.parametrize("form", SAVED)
def test_a_table_reads_the_same_under_its_schema_however_it_was_saved(draft, path, form, private):
    # A cell that runs over two lines is the owner's to allow.
    schema = draft(SAVED[form], reading={"multiline": form == "other order and more columns"})
    schema.check(path)
    np.testing.assert_array_equal(features(schema, path, private), EXPECTED)
    assert TableSchema.recognises(path)


@pytest.mark.parametrize(
    ("contents", "cure", "reading"),
    [
        (CLEAN.replace(",Lyon", "").replace("25,", "25"), "--set reading.short_rows=true", {"short_rows": True}),
        (CLEAN + "Total,1152.75,\nExported on Monday\n", "--set reading.footer=2", {"footer": 2}),
        (workbook(old=ROWS[:2], new=ROWS), "--set reading.sheet=", {"sheet": "new"}),
        ("age;weight;town\n61;70,500;Lyon\n48;;\n75;1.082;\n", "--set reading.decimal=", {"decimal": ","}),
        (CLEAN.replace("Lyon", "Lyon é").encode() + b"1,2,\xe9\n" * 2, "--encoding", {"encoding": "utf-8"}),
    ],
    ids=["short rows", "totals", "sheet", "decimal", "encoding"],
)
def test_an_ambiguous_table_names_the_setting_that_then_settles_it(draft, path, contents, cure, reading):
    with pytest.raises(InputError, match=cure) as error:
        draft(contents)
    assert "app." not in str(error.value)
    assert features(draft(contents, reading=reading), path, True)[:3, 0].tolist() == [61, 48, 75]


@pytest.mark.parametrize("rows", ["P1,Smith,70,1\nP2,Jones,81,0\nP3,Brown,55,0\n", "F,no\nM,no\nF,yes\n"])
def test_a_patients_row_is_never_drafted_as_the_header(draft, rows):
    with pytest.raises(InputError, match="no row seems to name the columns"):
        draft(rows)


@pytest.mark.parametrize("save", [lambda rows: "\n".join(map(",".join, rows)), lambda rows: workbook(ward=rows)])
@pytest.mark.parametrize("line", [2, 3])
def test_a_row_with_no_number_is_not_taken_for_a_header_that_has_some(draft, save, line):
    rows = [["name", "town", "2019", "2020"], *([f"N{n}", f"T{n}", str(n % 5), str(n % 7)] for n in range(30))]
    rows[line - 1] = ["Bo Kim", "Hull", "x", "-"]
    with pytest.raises(InputError, match=f"(?s)line 1 or line {line}.*--set reading.header=1"):
        draft(save(rows))
    assert {"2019", "2020"} <= draft(save(rows), reading={"header": 1}).columns.keys()


def test_the_owner_is_told_of_the_lines_above_the_header(draft):
    draft(f"Ward 7\n\n{WARD}")
    assert "left out 2 lines above line 3" in draft.notes


def test_a_sheets_footnotes_are_no_gaps_in_the_column_of_patients(draft):
    rows = [["id", "study_id", "age"], *([n, f"P{n // 3}", 40 + n % 7] for n in range(90))]
    assert draft(workbook(ward=[*rows, ["From the registry"], ["Ages in years"]])).patient == "study_id"


def test_one_patients_word_does_not_decide_a_columns_kind(draft):
    table = "patient_id,hiv,age\n" + "".join(f"P{n},,{40 + n}\n" for n in range(20))
    assert draft(table + "P20,positive,50\n" * 9) == draft(table)


@pytest.mark.parametrize(
    "contents",
    [
        "The patient was well, and went home.\nShe came back, with a cough.\nHe was seen twice, then left.\n",
        "one two three\nfour five six\nseven eight nine\n",
        '{"text": "a", "id": 1}\n{"text": "b", "id": 2}\n',
        "word\nword\n",
        "",
        "\0\0\x08\x03" + "\0,\n" * 99,
        "PK\x03\x04",
    ],
)
def test_what_is_no_table_is_not_recognised(path, contents):
    path.write_text(contents)
    assert not any(map(TableSchema.recognises, (path, path.parent, path.parent / "absent")))


def test_a_small_hospital_offers_every_clinical_column_and_none_that_identifies(draft):
    n = np.arange(20)
    offered = {
        "hospital_name": "St Anne",
        "site_id": 7,
        "dose": "",
        "sex": "Female",
        "age": 90 - n * 7 % 23,
        "histology": [f"type {'abcdefghijklmn'[each % 14]}" for each in n],
        "admission_type_id": n % 6,
        "troponin": ["<5", "7.5", "not done", "31"] * 5,
    }
    withheld = {
        "surname": "",
        "contact": [f"someone{each}@example.org" for each in n],
        "visit_id": 7000 + n,
        "seen": [f"2021-03-{each + 1:02}" for each in n],
        "story": [f"fell at home on day {each} and was brought in" for each in n],
    }
    frame = pd.DataFrame({"mrn": [f"ZX{400 + each // 2}" for each in n], **offered, **withheld})
    schema = draft(frame.to_csv(index=False))
    assert (schema.unit(), schema.groups_examples()) == ('patient, by the column "mrn"', True)
    assert schema.column_names() == ["mrn", *offered]
    assert [name for name in offered if schema.columns[name].kind == "category"] == [
        "hospital_name",
        "sex",
        "histology",
    ]
    assert all(f"# {name} = " in draft.text for name in withheld)
    assert not [cell for cell in frame.astype(str).to_numpy().ravel() if len(cell) > 1 and cell in draft.text]


def test_the_owner_can_name_the_patient_or_say_that_there_is_none(draft):
    assert draft(WARD, patient="ID").unit() == draft(WARD).unit()
    assert (draft(WARD, patient=False).unit(), "id" in draft(WARD, patient=False).columns) == ("row", False)
    with pytest.raises(InputError, match=r'no column "mrn".\nGive --patient one of "id"'):
        draft(WARD, patient="mrn")


def test_a_sidecar_is_folded_in_and_one_that_says_more_is_refused(draft, path):
    sidecar = path.with_name("ward.fedcore.toml")
    said = 'missing = [41]\n[columns]\nid = "Nr"\nsex = { name = "Sexe", codes = { 1 = "F", 2 = "M" } }\n'
    sidecar.write_text(said)
    schema = draft(WARD.replace("id,sex", "Nr,Sexe").replace("F", "1").replace("M", "2"), patient="Nr")
    schema.check(path)
    np.testing.assert_array_equal(inputs(load(schema, path))[:2], [[0, 40], [1, np.nan]])
    for old, new, key in (
        ("41", "42", "missing"),
        ('"F"', '"M"', "columns.sex"),
        ("[c", "reading.header=2\n[c", "reading"),
    ):
        sidecar.write_text(said.replace(old, new))
        with pytest.raises(InputError, match=f'does not say the same of "{key}'):
            schema.check(path)


def test_only_the_file_as_a_whole_fails_the_check(draft, path):
    schema = draft(WARD)
    path.write_bytes(WARD.encode() + b'\xff,"\n1\n')
    schema.check(path)
    for contents in (WARD.replace("age", "years"), WARD.replace(",", ";"), WARD.partition("\n")[2], ""):
        path.write_text(contents)
        with pytest.raises(InputError, match=r"header does not name.*\n.*--redraft"):
            schema.check(path)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"columns": {}}, "patient"),
        ({"patient": True, "columns": {}}, "or false"),
        ({"patient": False, "columns": {"age": {}}}, "needs kind"),
        ({"patient": "id", "columns": {"n": {"kind": "number", "name": "ID"}}}, "column of patients"),
    ],
)
def test_a_mistake_in_a_schema_is_refused(keys, message):
    with pytest.raises(ValidationError, match=message):
        TableSchema(**keys)


def test_drafting_does_not_import_torch(path):
    path.write_text(WARD)
    code = "from fedcore_clients.schemas.table import *; import sys; TableSchema.draft(Path(sys.argv[1]), {})"
    subprocess.run([sys.executable, "-c", f"{code}; assert 'torch' not in sys.modules", path], check=True)


@pytest.mark.parametrize(
    ("job", "message"),
    [
        ({"columns": {"ID": {"values": ["P1", "P2"]}}}, "names the patients"),
        ({"label": "id"}, "names the patients"),
        ({"columns": {"P1": {}, "42": {}}}, 'column "P1", which the schema does not offer'),
        ({"columns": {"sex": {}}}, "as a number"),
        ({"columns": {"age": {}, "AGE": {}}}, "twice"),
    ],
)
def test_a_job_that_does_not_fit_is_refused_from_the_schema_alone(draft, job, message):
    with pytest.raises(InputError, match=message):
        Tabular(**JOB | job).bind(draft(WARD), private=True)


def test_a_job_cannot_choose_the_kind_of_data_or_the_patient(draft, path):
    with pytest.raises(InputError, match='kind "other"'):
        Tabular(**JOB).bind(Schema(), True)
    with pytest.raises(InputError, match="each row is one patient"):
        Tabular(**JOB, patient="id").bind(draft(WARD, patient=False), True)
    schema, people = draft(WARD), [f"p{n // 2}" for n in range(20)]
    for private in (True, False):
        for job in ({}, {"patient": "visit"}, {"missing": ["P3"]}, {"reading": {"header": 5, "separator": "P"}}):
            assert load(schema, path, private, **job).units == people


def test_neither_a_byte_nor_a_jobs_words_change_how_other_rows_are_decoded(draft, path):
    table = "sex,died,name\n" + "Féminin,1,Lefèvre\n" * 9
    job = {"columns": {"sex": {"values": ["Féminin", "Fйminin", "FÃ©minin"]}}, "missing": ["Lefиvre"]}
    for encoding in ("utf-8", "cp1252"):
        schema = draft(table.encode(encoding))
        path.write_bytes(table.encode(encoding) + "Féminin,0,".encode(encoding) + b"\x81\n")
        assert inputs(load(schema, path, **job)) == [[0]] * 10


def test_under_dp_a_bad_cell_is_missing_and_a_bad_row_absent_and_without_it_they_are_refused(draft, path):
    schema = draft(WARD)
    path.write_text('id,sex,age,died\nP1,F,7O,1\nP2,X,50,0\nP3,M,50,2\n,M,50,1\nP4,M,50\nP5,"M,50,1\nP6,M,900,1\n')
    data = load(schema, path)
    np.testing.assert_array_equal(inputs(data), [[0, np.nan], [np.nan, 50], [1, 100]])
    assert (data.units, data.examples.tensors[1].tolist()) == (["p1", "p2", "p6"], [1, 0, 1])
    for part in ('line 2, column "age"', '"died" cannot be read', "not named", "fewer cells", "quote"):
        assert part in "\n".join(data.notes)
    shares = Tabular(**JOB).bind(schema, True).readable(path)
    assert shares == pytest.approx({"died": 4 / 7, "sex": 4 / 7, "age": 3 / 7, "id": 4 / 7})
    with pytest.raises(InputError, match=r'(?s)"7O" is not a number.*schema.toml'):
        load(schema, path, private=False)


@pytest.mark.parametrize(
    "job",
    [
        {},
        {"objective": "multiclass", "columns": {"age": {}, "died": {"values": [0, 1, 2]}}},
        {"objective": "regression"},
        {"objective": "survival", "time": "age"},
    ],
)
def test_with_no_usable_row_the_examples_keep_their_shapes_and_types(draft, path, job):
    schema = draft(WARD)
    full = load(schema, path, **job).examples.tensors
    for rows in ("", "P1,F,1,x\nP2,F,-1,\n"):
        path.write_text("id,sex,age,died\n" + rows)
        data = load(schema, path, **job)
        assert [(each.shape, each.dtype) for each in data.examples.tensors] == [
            (each[:0].shape, each.dtype) for each in full
        ]
        assert data.units == []


def test_a_row_with_a_negative_time_is_absent(draft, path):
    data = load(draft(WARD.replace(",41,", ",-41,")), path, objective="survival", time="age")
    assert data.examples.tensors[1][:2, 1].tolist() == [40, 42]


def test_a_cell_of_several_lines_is_pointed_out_and_read_only_if_the_owner_allows_it(draft, path):
    table = 'sex,age,died,note\nF,1,1,"a\nb"\nM,2,0,c\n'
    assert inputs(load(draft(table), path)) == [[1, 2]]
    assert ("--set reading.multiline=true" in draft.notes, "multiline" in draft.text) == (True, False)
    assert inputs(load(draft(table, reading={"multiline": True}), path)) == [[0, 1], [1, 2]]
    # As Excel saves it, the break within a cell is not the file's line end.
    assert len(inputs(load(draft(table.replace("\n", "\r\n").replace("a\r", "a")), path))) == 2


@pytest.mark.parametrize("added", ["F,77,1", 'F,"77,1', "F,77"])
def test_a_row_with_another_line_end_takes_no_other_with_it(draft, path, added):
    rows = [f'"F",{age},{age % 2}\r\n' for age in range(30, 50)]
    schema = draft("sex,age,died\r\n" + "".join(rows))
    path.write_bytes(("sex,age,died\r\n" + "".join(f"{added}\n{row}" for row in rows)).encode())
    assert [age for _, age in inputs(load(schema, path)) if age != 77] == list(range(30, 50))


def test_rows_that_were_appended_with_other_line_ends_are_read(draft, path):
    assert len(inputs(load(draft(WARD.replace("\n", "\r\n", 5)), path))) == 20


def test_a_row_among_those_with_other_line_ends_is_reported_on_its_own_line(draft):
    draft(WARD.replace("\n", "\r\n", 5) + "P10,F\r\nP11,F,50,1,7\r\n")
    assert "fewer cells than the header, on line 22" in draft.notes
    assert "more cells than the header, on line 23" in draft.notes


@pytest.mark.parametrize("name", ["Vorname", "Nachname", "Prénom", "apellidos"])
def test_names_that_patients_share_are_not_offered(draft, name):
    table = f"{name},age\n" + "".join(f"{['Kim', 'Lee', 'Roy'][n % 3]},{40 + n % 7}\n" for n in range(30))
    assert list(draft(table).columns) == ["age"]
