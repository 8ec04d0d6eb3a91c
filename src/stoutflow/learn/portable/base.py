"""What all stored scorers share."""

from abc import abstractmethod

from stoutflow.files.stored import StoredModel
from stoutflow.learn.trees import Floats


class Portable(StoredModel):
    """A fitted classifier of two classes."""

    @property
    @abstractmethod
    def width(self) -> int:
        """The number of input columns."""

    @abstractmethod
    def probability(self, rows: Floats) -> Floats:
        """For each row, the probability of the malicious class, which is the second."""


def has_shape(matrix: list[list[float]], rows: int, columns: int) -> bool:
    return len(matrix) == rows > 0 and {len(row) for row in matrix} == {columns}
