"""NSL-KDD's training and test files as matrices."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from stoutflow.errors import InputError
from stoutflow.learn.portable.encoding import Encoding
from stoutflow.learn.trees import Floats
from stoutflow.papers.benchmark_files import file_name, nearest_in_size, tables_under
from stoutflow.read.tables import Table
from stoutflow.read.tables.kdd import NSL_KDD

# What the data set's own description calls discrete, besides the three columns of text.
_BINARY = ("land", "logged_in", "root_shell", "su_attempted", "is_host_login", "is_guest_login")
_TEST_ONLY = ["mscan", "apache2", "processtable", "snmpguess", "saint", "mailbomb"]
TRAINING_ROWS, TEST_ROWS = 125_973, 22_543  # as published
_SERVICES = 70  # all of them: the publication keeps the rare ones too


class Part(NamedTuple):
    rows: Floats
    malicious: NDArray[np.bool_]
    classes: NDArray[Any]

    def take(self, places: NDArray[Any]) -> Part:
        return Part(*(column[places] for column in self))

    def sample(self, most: int | None, seed: int) -> Part:
        if most is None or len(self.rows) <= most:
            return self
        return self.take(np.random.default_rng(seed).choice(len(self.rows), most, replace=False))


@dataclass(frozen=True)
class Split:
    name: str
    train: Part
    test: Part
    continuous: tuple[int, ...]  # places of columns

    @cached_property
    def unseen(self) -> NDArray[np.bool_]:
        """The test rows whose attack type has no training row."""
        return self.test.malicious & ~np.isin(self.test.classes, np.unique(self.train.classes))

    def reshuffled(self, seed: int) -> Self:
        pool = Part(*map(np.concatenate, zip(self.train, self.test, strict=True)))
        order, size = np.random.default_rng(seed).permutation(len(pool.rows)), len(self.train.rows)
        return replace(self, train=pool.take(order[:size]), test=pool.take(order[size:]))


def official_split(folder: Path, notes: list[str]) -> Split:
    """A test file has attacks that training lacks. Of several, the nearest in size is taken."""
    passed_over: list[str] = []
    tests: list[Table] = []
    trainings: list[Table] = []
    for table in tables_under(folder, NSL_KDD, passed_over):
        if table.classes.filter(table.malicious).n_unique() < 2 or table.malicious.all():
            continue  # the ARFF files do not name their attacks
        (tests if table.classes.is_in(_TEST_ONLY).any() else trainings).append(table)
    if not (trainings and tests):
        cause = passed_over[0] if passed_over else "it needs KDDTrain+.txt and KDDTest+.txt"
        raise InputError(f"no NSL-KDD training and test files under {folder}: {cause}")
    train, test = nearest_in_size(trainings, TRAINING_ROWS), nearest_in_size(tests, TEST_ROWS)
    if missing := [name for name in train.features.columns if name not in test.features]:
        raise InputError(f"{file_name(test)} lacks columns: {', '.join(missing)}")
    notes += [*train.ledger.warnings, *test.ledger.warnings]
    notes += [f"Passed over {cause}" for cause in passed_over]
    encoding = Encoding.learn(train.features, train.features.columns, _SERVICES)

    def part(table: Table) -> Part:
        classes = table.classes.to_numpy().astype(str)
        return Part(encoding.matrix(table.features), table.malicious.to_numpy(), classes)

    continuous = tuple(at for at, name in enumerate(encoding.numbers) if name not in _BINARY)
    return Split(f"{file_name(train)} and {file_name(test)}", part(train), part(test), continuous)
