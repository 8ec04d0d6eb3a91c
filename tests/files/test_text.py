import pytest

from stoutflow.errors import InputError
from stoutflow.files.text import decode_chunks, read_text

TEXT = "host=10.0.0.1  # caf\u00e9 \U0001f600\n"
ENCODINGS = [
    TEXT.encode(),
    *(("\ufeff" + TEXT).encode(e) for e in ("utf-8", "utf-16le", "utf-16be")),
]


@pytest.mark.parametrize("data", ENCODINGS)
def test_file_and_bytewise_decoding_agree(tmp_path, data):
    (tmp_path / "a").write_bytes(data)
    assert read_text(tmp_path / "a", len(data), "note") == TEXT
    assert "".join(decode_chunks(bytes([byte]) for byte in data)) == TEXT


@pytest.mark.parametrize(
    ("data", "message"),
    [(b"#" * 11, "over 10 bytes, too large for a note"), (b"a\ncaf\xe9\n", "a:2: .* not UTF-8")],
)
def test_large_and_undecodable_files_are_rejected(tmp_path, data, message):
    (tmp_path / "a").write_bytes(data)
    with pytest.raises(InputError, match=message):
        read_text(tmp_path / "a", 10, "note")
