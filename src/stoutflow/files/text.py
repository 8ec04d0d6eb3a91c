"""Uniform decoding and size limits for user-supplied text files."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import webencodings

from stoutflow.errors import InputError


def decode_chunks(chunks: Iterable[bytes], errors: str = "replace") -> Iterator[str]:
    """Decode UTF-8, or UTF-16 after a byte-order mark, as browsers do. The mark is dropped."""
    text: Iterator[str] = webencodings.iter_decode(chunks, webencodings.UTF8, errors)[0]
    return text


def read_text(path: Path, max_bytes: int, description: str) -> str:
    """Read a file of at most `max_bytes`. Errors use `description`, such as "configuration"."""
    try:
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    return decode_file(data, path, max_bytes, description)


def decode_file(data: bytes, path: Path, max_bytes: int, description: str) -> str:
    if len(data) > max_bytes:
        raise InputError(f"{path} is over {max_bytes:,} bytes, too large for a {description}")
    try:
        return "".join(decode_chunks([data], "strict"))
    except UnicodeDecodeError as error:
        remaining_bytes = len(error.object) - error.start  # `object` may be only a suffix of `data`
        line = data.count(b"\n", 0, len(data) - remaining_bytes) + 1
        raise InputError(
            f"{path}:{line}: this is not UTF-8 text, so not a {description}; save the file as UTF-8"
        ) from None


def read_lines(path: Path, max_bytes: int, description: str) -> list[str]:
    # Concatenated files retain their byte-order marks.
    return re.split(r"\r\n|\r|\n", read_text(path, max_bytes, description).replace("\ufeff", ""))


def check_json_size(text: str, name: object, *, most_values: int, most_parts: int) -> None:
    """Limit `text` by counting punctuation, since parsing can take 30 times its size in memory.

    `most_parts` limits strings, keys, arrays and objects, which cost far more than numbers.
    """
    if text.count(",") > most_values:
        raise InputError(f"{name} holds more values than the limit of {most_values:,}")
    if text.count('"') // 2 + text.count("[") + text.count("{") > most_parts:
        raise InputError(f"{name} holds more texts and lists than the limit of {most_parts:,}")
