import pytest

from kvchat import InputError
from kvchat.files import decode_text, parse_json

TEXTS = ["Zoë", "Ça va, Señor Müller?\nÉté à Besançon – 5 €", '{"name": "café"}', "ok"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize("text", TEXTS)
def test_text_reads_the_same_however_it_was_saved(text, encoding):
    assert decode_text(text.replace("\n", "\r\n").encode(encoding), "f") == text


@pytest.mark.parametrize(
    "text", ["", "東京 ✓", "word ±", "§", "\x1b[31m§§§ ¶¶¶ \x07" * 50, "# coding: latin-1\né"]
)
def test_any_valid_utf8_is_read_as_that(text):
    assert decode_text(text.encode(), "f") == text


@pytest.mark.parametrize(
    "data",
    [b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR\0\0\x01\x81\x8d", "Привет, как дела?".encode("cp1251") * 5],
)
def test_what_would_be_misread_is_refused(data):
    with pytest.raises(InputError, match="Save it as UTF-8"):
        decode_text(data, "f")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"a": 1,\n}', "line [12], column.*trailing comma"),
        ("[" * 10_000, "nested"),
        ("[1e999]", "finite"),
        ("```json\n{}\n```", "remove the ```"),
        ('{"a": 1 // one\n}', "no comments"),
        ("{'a': 1}", "double quotes"),
        (r'["C:\Users"]', "backslash twice"),
        (r'["C:\users"]', "backslash twice"),
    ],
)
def test_bad_json_names_the_cause(text, message):
    with pytest.raises(InputError, match=message):
        parse_json(text, "f")
