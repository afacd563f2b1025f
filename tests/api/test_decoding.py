import itertools

import pytest

from fedcore.api import InputError, decode

WESTERN = [
    "Féminin Décédé Âge Hôpital sœur à",
    "männlich Größe Ärztin Straße",
    "Sí año Málaga",
    "Não óbito Conceição",
    "Århus Tromsø Næstved Län",
    "µg/L °C m² € ±",
    "età Forlì più",
]


def table(words):
    return "id,note\n" + "".join(f"{row},{words[row % len(words)]}\n" for row in range(12))


@pytest.mark.parametrize("language", WESTERN)
def test_a_small_western_table_reads_as_it_was_written(language):
    for words in (each for count in (1, 2, 3) for each in itertools.combinations(language.split(), count)):
        assert decode(table(words).encode("cp1252"), "ward").text == table(words)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_unicode_is_known_by_its_bytes_whatever_is_stated(encoding):
    text = table(["Zürich", "東京"])
    decoded = decode(text.encode(encoding), "ward", "cp1251")
    assert (decoded.text, decoded.note) == (text, "")
    assert decode(text.encode(encoding), "ward", decoded.encoding, fixed=True).text == text


@pytest.mark.parametrize(("encoding", "words"), [("cp1251", "мужской женский возраст"), ("cp932", "男性 女性 あり")])
def test_another_script_is_detected_and_its_words_are_shown(encoding, words):
    decoded = decode(table(words.split()).encode(encoding), "ward")
    assert decoded.text == table(words.split())
    assert all(f'"{word}"' in decoded.note for word in words.split())


@pytest.mark.parametrize("words", [["Féminin"], ["женский", "мужской"], ["女性"]])
@pytest.mark.parametrize("odd", [b"\xe9", b"\xff", b"M\xfcller", b"\x81"])
def test_utf8_with_one_bad_byte_is_refused_at_its_line(words, odd):
    with pytest.raises(InputError, match=r"ward, line 14: this is not UTF-8 text\.\n.*--encoding"):
        decode(table(words).encode() + b"12," + odd + b"\n", "ward")


def test_a_fixed_encoding_replaces_a_bad_byte_and_nothing_else():
    assert decode("é\n".encode() + b"\xe9\n", "ward", "utf-8", fixed=True).text == "é\n\ufffd\n"


def test_a_zero_byte_at_the_start_does_not_make_a_file_utf16():
    assert decode(b"a\0b\nc\n", "ward").text == "a\0b\nc\n"
