"""Typed values as the database holds them: JSON, compressed because of its empty timelines."""

import zlib
from pathlib import Path
from typing import cast

from pydantic import TypeAdapter
from pydantic_core import SchemaValidator

from stoutflow.files.stored import enable_fail_fast
from stoutflow.files.streams import MAX_EXPANSION
from stoutflow.state.store import DATABASE_NAME, CorruptStateError

_MAX_DOCUMENT_BYTES = 1 << 30


def decompress_document(document: bytes) -> bytes:
    # At the level that `encode` uses, nothing shrinks more than 230 times.
    max_size = min(MAX_EXPANSION * len(document), _MAX_DOCUMENT_BYTES)
    return zlib.decompressobj().decompress(document, max_size)


class DocumentCodec[Value]:
    def __init__(self, value_type: type[Value]) -> None:
        self._adapter = TypeAdapter(value_type)
        enable_fail_fast(self._adapter.core_schema)
        self._validator = SchemaValidator(self._adapter.core_schema)

    def encode(self, value: Value) -> bytes:
        return zlib.compress(self._adapter.dump_json(value, exclude_defaults=True), 1)

    def decode(self, document: bytes, directory: Path) -> Value:
        try:
            return cast(Value, self._validator.validate_json(decompress_document(document)))
        except (ValueError, zlib.error, TypeError) as error:
            raise CorruptStateError(directory / DATABASE_NAME) from error
