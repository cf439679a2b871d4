import pytest

from kvchat import InputError
from kvchat.core.files import decode_text, parse_json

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
    [b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR\0\0\x01\x81\x8d"],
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


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Été à Besançon", "cp1252"),
        ("имя;город\nИван;Москва", "cp1251"),
        ("名前,住所\n山田,東京", "cp932"),
    ],
)
def test_a_code_page_is_read_and_named(caplog, text, encoding):
    assert decode_text(text.encode(encoding), "f") == text
    assert f"f is not UTF-8, and was read as {encoding}" in caplog.text


@pytest.mark.parametrize(("text", "encoding"), [("Mały żółw", "cp1250"), ("Größe", "cp850")])
def test_a_code_page_that_looks_like_another_can_be_named(caplog, monkeypatch, text, encoding):
    decode_text(text.encode(encoding), "f")
    assert "--encoding" in caplog.text
    caplog.clear()
    monkeypatch.setenv("KVCHAT_ENCODING", encoding)
    assert [decode_text(text.encode(one), "f") for one in (encoding, "utf-8", "utf-16")] == [
        text
    ] * 3
    assert not caplog.text


@pytest.mark.parametrize(
    ("data", "text"),
    [("Köln 東京".encode()[:-1], "Köln 東\ufffd"), (b"caf\xc3\xa9 \x92s", "café \ufffds")],
)
def test_utf8_with_a_bad_byte_stays_utf8_and_says_so(caplog, data, text):
    assert decode_text(data, "f") == text
    assert "damaged in 1 place" in caplog.text


def test_a_pdf_is_never_read_as_its_source():
    with pytest.raises(InputError, match="is a PDF"):
        decode_text(b"%PDF-1.4\n1 0 obj\n<< >>\nendobj\n", "f")
