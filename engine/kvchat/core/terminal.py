"""Keeps text from a user, a model or a tool from steering the terminal that shows it."""

_VISIBLE = (
    {code: chr(0x2400 + code) for code in range(32) if chr(code) not in "\n\t\r"}
    | {ord("\r"): "", 0x7F: "␡"}
    | dict.fromkeys([*range(0x80, 0xA0), *range(0xD800, 0xE000)], "\ufffd")
)


def printable(text: str) -> str:
    """Text with each control character replaced by a picture of it."""
    return text.translate(_VISIBLE)


def unambiguous(text: str) -> str:
    """For text that is to be approved: what is invisible, or reorders others, becomes an escape."""
    import regex

    hidden = r"(?![\n ])[\p{C}\p{Z}\p{Default_Ignorable_Code_Point}]"
    return regex.sub(hidden, lambda found: ascii(found[0])[1:-1], text)
