"""The model file: JSON that holds data only, is checked on loading, and has a format version."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from stoutflow.errors import InputError
from stoutflow.files.kinds import MODEL
from stoutflow.files.outputs import check_outputs
from stoutflow.files.stored import MAX_FILE_BYTES, StoredModel, load_stored
from stoutflow.learn.appcon.detector import AppCon
from stoutflow.learn.asnm import Asnm
from stoutflow.learn.card import Card
from stoutflow.learn.classifiers import NOT_FOR_FLOWS, FlowClassifier, TableClassifier
from stoutflow.learn.hardened import Hardened


class Model(StoredModel):
    format: Literal["stoutflow-model"] = "stoutflow-model"
    version: Literal[1, 2] = 2  # 2 only adds fields, so 1 needs no migration
    card: Card
    detector: Annotated[
        AppCon | Asnm | FlowClassifier | Hardened | TableClassifier, Field(discriminator="kind")
    ]

    def save(self, path: str | Path) -> None:
        if len(self.model_dump_json().encode()) >= MAX_FILE_BYTES:
            raise InputError(
                f"this model would pass the limit of {MAX_FILE_BYTES >> 20} MB and could not be"
                " loaded: train on less, or choose another recipe"
            )
        check_outputs([(Path(path), MODEL)])
        self.write(Path(path))


def load_model(path: str | Path) -> Model:
    """A saved model. Loading runs no code."""
    return load_stored(Model, Path(path), "model")


def load_flow_model(path: Path) -> Model:
    """For commands that read only flows, so that they refuse a table's model before reading."""
    model = load_model(path)
    if isinstance(model.detector, TableClassifier):
        raise InputError(f"{path}: {NOT_FOR_FLOWS}")
    return model
