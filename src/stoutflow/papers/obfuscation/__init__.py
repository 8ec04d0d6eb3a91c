"""Homoliak et al. (2018): evasion by network-level obfuscation, and training against it."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import count
from pathlib import Path

from threadpoolctl import threadpool_limits  # type: ignore[import-untyped]

from stoutflow.errors import InputError
from stoutflow.features.asnm.recording import are_captures
from stoutflow.files.inputs import expand_inputs
from stoutflow.papers.comparison import Comparison, Table
from stoutflow.papers.obfuscation.corpus import Corpus, from_captures, from_table
from stoutflow.papers.obfuscation.experiments import FOLDS, cross_validate, leave_one_out
from stoutflow.papers.obfuscation.tables import tables
from stoutflow.progress import Progress
from stoutflow.read.tables.asnm import ASNM
from stoutflow.read.tables.detect import detect_layout

CITATION = (
    "Homoliak et al., Improving Network Intrusion Detection Classifiers by Non-payload-Based "
    "Exploit-Independent Obfuscations: An Adversarial Approach, 2018"
)
_NOTES = (
    f"Ours is pooled over one seeded {FOLDS}-fold split. Features and parameters are chosen inside"
    " the folds, and all copies of a connection share a fold. The paper selects once, on all its"
    " data, and its Table 4 includes the direct attacks that were trained on.",
    "DL features are selected on direct attacks and legitimate traffic; DOL features on the"
    " obfuscated connections too.",
    "The tree, the SVM and logistic regression use the kernel naive Bayes's features.",
)


def reproduce(data: Path, progress: Progress) -> Comparison:
    passed_over: list[str] = []
    results: list[Table] = []
    for load in _sources(data, passed_over, progress):
        try:
            corpus = load()
        except InputError as error:
            passed_over.append(str(error))
        else:
            results += measure(corpus, progress)
    if not results:
        needs = "it needs ASNM-NPBO, ASNM-TUN, or captures in a folder named apps"
        raise InputError(f"no usable data under {data}: {passed_over[0] if passed_over else needs}")
    notes = (*_NOTES, *(f"Passed over {cause}" for cause in passed_over))
    return Comparison(CITATION, tuple(results), notes)


def measure(corpus: Corpus, progress: Progress) -> list[Table]:
    """Every experiment that the corpus allows."""
    steps = count(1)

    def step() -> None:
        progress(f"fitting on {corpus.title}", next(steps), None)

    with threadpool_limits(1):  # the fits are too small to share out
        return list(tables(corpus, cross_validate(corpus, step), *leave_one_out(corpus, step)))


def _sources(
    data: Path, passed_over: list[str], progress: Progress
) -> Iterator[Callable[[], Corpus]]:
    captures = []
    for path in (item.path for item in expand_inputs([data]) if item.path):
        if path.absolute().parent.name == "apps" and are_captures([path]):
            captures.append(path)
            continue
        try:
            if detect_layout(path) is ASNM:
                yield partial(from_table, path)
        except InputError as error:
            passed_over.append(str(error))
    if captures:
        yield partial(from_captures, captures, progress)
