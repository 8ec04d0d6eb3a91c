"""One module a publication: its protocol and its published figures."""

from importlib import import_module
from pathlib import Path

from stoutflow.errors import InputError
from stoutflow.progress import Progress, no_progress
lazy from stoutflow.papers.comparison import Comparison

# Name -> the module whose `reproduce(data, progress)` gives a Comparison. Only the one asked for is
# imported, so that `--help` can list them all at no cost.
PAPERS = {
    "appcon": "stoutflow.papers.appcon",
    "ensembles": "stoutflow.papers.ensembles",
    "graph-som": "stoutflow.papers.graph_som",
    "obfuscation": "stoutflow.papers.obfuscation",
    "pcc": "stoutflow.papers.pcc",
}
SUBSAMPLED = ("ensembles", "pcc")  # their `reproduce` also takes `full`


def reproduce(
    paper: str, data: str | Path, progress: Progress | None = None, *, full: bool = False
) -> Comparison:
    """Run a paper's protocol on whichever of its data sets are under the folder `data`.

    With `full`, slow learners get every row.
    """
    if full and paper in PAPERS and paper not in SUBSAMPLED:
        raise InputError(f"--full is only for: {', '.join(SUBSAMPLED)}")
    if paper not in PAPERS:
        raise InputError(f"unknown paper {paper!r}; choose from: {', '.join(PAPERS)}")
    run, options = import_module(PAPERS[paper]).reproduce, {"full": True} if full else {}
    result: Comparison = run(Path(data), progress or no_progress, **options)
    return result
