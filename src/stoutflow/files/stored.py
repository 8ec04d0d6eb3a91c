"""Persistent user files: JSON of plain data, validated on load."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, GetCoreSchemaHandler, ValidationError
from pydantic_core import CoreSchema, from_json

from stoutflow.errors import InputError
from stoutflow.files.outputs import write_atomically
from stoutflow.files.text import check_json_size, read_text

MAX_FILE_BYTES = 256 << 20  # a forest of 100 full trees on a million rows takes about 100 MB
MAX_VALUE_COUNT, MAX_OBJECT_COUNT = 40_000_000, 1_000_000  # a tree node has five values


def enable_fail_fast(schema: object) -> None:
    """Set `fail_fast` on every list in `schema`; pydantic otherwise keeps an error per item."""
    if isinstance(schema, dict):
        if schema.get("type") in ("list", "tuple", "set", "frozenset"):
            schema["fail_fast"] = True
        schema = list(schema.values())
    for child in schema if isinstance(schema, list) else ():
        enable_fail_fast(child)


class StoredModel(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        schema = handler(source)
        enable_fail_fast(schema)
        return schema

    def model_post_init(self, context: object) -> None:
        self._check()

    def _check(self) -> None:
        """Override to validate relations between fields, with `require`."""

    def write(self, path: Path) -> None:
        text = self.model_dump_json() + "\n"
        name = f"{path} could not be loaded again: it"
        check_json_size(text, name, most_values=MAX_VALUE_COUNT, most_parts=MAX_OBJECT_COUNT)
        with write_atomically(path) as temporary_path:
            temporary_path.write_text(text, encoding="utf-8")


def require(condition: bool, message: str) -> None:
    """Raise ValueError unless `condition`; `load_stored` reports it as a damaged file."""
    if not condition:
        raise ValueError(message)


def load_stored[File: StoredModel](model_type: type[File], path: Path, description: str) -> File:
    """Load `path` as `model_type`, which has the fields `format` and `version`."""
    text = read_text(path, MAX_FILE_BYTES, f"stoutflow {description} file")
    if f'"{model_type.model_fields["format"].default}"' not in text:
        raise InputError(f"{path}: not a stoutflow {description} file")
    check_json_size(text, path, most_values=MAX_VALUE_COUNT, most_parts=MAX_OBJECT_COUNT)
    try:
        # Two steps, because each error of `model_validate_json` holds a copy of its input.
        return model_type.model_validate(from_json(text))
    except ValidationError as error:
        errors = error.errors(include_url=False)
    except ValueError as error:
        raise InputError(
            f"{path}: damaged {description} file: the text: Invalid JSON: {error}"
        ) from None
    version = next((item["input"] for item in errors if item["loc"] == ("version",)), None)
    if isinstance(version, int) and version > 1:
        raise InputError(f"{path}: {description} format {version} needs a newer stoutflow")
    location = ".".join(map(str, errors[0]["loc"]))[:80] or "the text"
    raise InputError(f"{path}: damaged {description} file: {location}: {errors[0]['msg'][:120]}")
