import gzip
import os

import pytest
import torch

from fedcore.api import InputError
from fedcore.trusted import examples
from fedcore_clients.language import Language
from fedcore_clients.texts import text
from tests.clients.language.samples import lines

CLEAN = "Où es-tu?\n\n北 wind\nblows\n"


def load(folder, contents, **options):
    (folder / "text").write_bytes(contents.encode() if isinstance(contents, str) else contents)
    return Language(**{"context": 8} | options).load(folder / "text")


def spelt(rows):
    return bytes(token for token in rows.flatten().tolist() if token >= 0).decode()


def test_every_byte_is_predicted_once_from_the_bytes_before_it(tmp_path):
    windows, targets = load(tmp_path, CLEAN).examples.tensors
    assert spelt(targets) == CLEAN
    assert torch.equal(windows[:, 1:], targets)
    assert windows[:, 0].tolist() == [ord("\n"), *CLEAN.encode()[7:-1:8]]


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        f"\ufeff{CLEAN}".encode("utf-16-be"),
        CLEAN.encode("utf-32"),
        CLEAN.encode("utf-16-le"),
        CLEAN.replace("\n", "\r"),
        CLEAN.rstrip(),
        f"{CLEAN}\r\n\r\n\x1a",
        CLEAN.replace("ù", "u\u0300"),
    ],
    ids=["bom", "windows", "big-endian", "utf-32", "unmarked", "old mac", "no last line end", "dos", "separate accent"],
)
def test_a_text_reads_the_same_however_it_was_saved(tmp_path, saved):
    assert spelt(load(tmp_path, saved).examples.tensors[1]) == CLEAN


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        ("café\r\n".encode() + "café\r\n".encode("cp1252"), "line 2: this is not UTF-8"),
        (b"a\0b\nc\n", "line 1: there is a zero byte"),
        (b"one\ntwo\0\0\0", "line 2: there is a zero byte"),
        (gzip.compress(b"one\n"), "is compressed"),
        (b"%PDF-1.7", "is a PDF"),
        (b"$FL2@(#) SPSS DATA FILE", "is an SPSS file"),
    ],
    ids=["mixed", "early zero", "zeros", "gzip", "pdf", "spss"],
)
def test_what_is_not_plain_text_is_refused_with_the_cause(tmp_path, saved, message):
    with pytest.raises(InputError, match=message):
        load(tmp_path, saved)


def test_a_text_that_is_not_unicode_is_read_with_a_note_of_its_accented_words(tmp_path):
    data = load(tmp_path, "one\r\ncafé\r\n".encode("cp1252"))
    assert spelt(data.examples.tensors[1]) == "one\ncafé\n" and '"café"' in data.notes[0]


def test_a_folder_a_missing_file_and_a_huge_one_are_refused(tmp_path):
    (tmp_path / "huge").touch()
    os.truncate(tmp_path / "huge", text.MAX_BYTES + 1)
    for name, message in ((".", "is a folder"), ("absent", "cannot read"), ("huge", "at most 256 MiB")):
        with pytest.raises(InputError, match=message):
            Language().load(tmp_path / name)


@pytest.mark.parametrize("record", [None, "line"])
def test_an_empty_file_has_no_examples(tmp_path, record):
    assert len(load(tmp_path, "\n", record=record).examples) == 0


@pytest.mark.parametrize(
    ("record", "expected"),
    [("line", ["Où es-tu?\n", "北 wind\n", "blows\n"]), ("paragraph", ["Où es-tu?\n\n", "北 wind\nblows\n\n"])],
)
def test_a_records_windows_are_one_unit_and_hold_nothing_else(tmp_path, record, expected):
    data = load(tmp_path, CLEAN, record=record)
    groups = examples.unpack(Language(), data)[0].by_unit
    windows, targets = data.examples.tensors
    assert [spelt(targets[group]) for group in groups] == expected
    assert {int(windows[group[0], 0]) for group in groups} == {ord("\n")}


def test_adding_a_record_moves_no_other_and_copies_stay_on_one_side(tmp_path):
    def sides(records):
        rows = examples.unpack(Language(), load(tmp_path, "\n".join(records), record="line"))[0]
        split = examples.split(rows, 0.5, 0, "a")
        return [{spelt(side.batch(torch.tensor(unit))[1]) for unit in side.by_unit} for side in vars(split).values()]

    train, test = sides(lines(40) * 2)
    assert train and test and not train & test
    assert [{each for each in side if "new" not in each} for side in sides(["new", *lines(40) * 2])] == [
        train,
        test,
    ]


def test_a_file_with_no_paragraphs_is_not_taken_for_one_huge_record(tmp_path):
    with pytest.raises(InputError, match="line 3: this paragraph is over 2,048 tokens"):
        load(tmp_path, "title\n\n" + "more\n" * 500, record="paragraph")
