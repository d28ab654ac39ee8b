"""Decoding of the text files in a data source."""

from scm.errors import UserError


def decode_text(content: bytes, location: str) -> str:
    """Decode UTF-8, with or without a BOM, and convert every line ending to LF."""
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        valid_prefix = error.object[: error.start]
    else:
        if "\0" not in text:  # UTF-16 without a BOM can be valid UTF-8
            return text.replace("\r\n", "\n").replace("\r", "\n")
        valid_prefix = content.partition(b"\0")[0]
    line_number = len((valid_prefix + b".").splitlines())
    raise UserError(f"{location} is not UTF-8 text (line {line_number}): save it as UTF-8")
