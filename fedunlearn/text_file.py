"""Reads a user's text file: UTF-8, UTF-16 with a byte-order mark, or Windows-1252."""

import io
import logging
from pathlib import Path

from fedunlearn.errors import BadInput

logging.getLogger("bs4.dammit").setLevel(logging.ERROR)  # it warns of every empty file


def read_text(path: Path, *, max_bytes: int | None = None) -> str:
    """Return the file's text, with every line end as `\\n`."""
    from bs4 import UnicodeDammit

    try:
        with path.open("rb") as file:
            content = file.read(max_bytes and max_bytes + 1)
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}.") from None
    if max_bytes and len(content) > max_bytes:
        raise BadInput(f"{path} is too large; the limit is {max_bytes:,} bytes.")
    # The order is fixed: a byte-order mark, then these. Statistics would misread short files.
    text = UnicodeDammit(content, user_encodings=["utf-8", "windows-1252"]).unicode_markup
    if text is None or "\0" in text:
        raise BadInput(f'{path} has NUL bytes, so it is not plain text; save it as "CSV UTF-8".')
    return io.StringIO(text, newline=None).read()
