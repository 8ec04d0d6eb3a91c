"""Apruzzese et al. (2020): detectors for each CTU-13 family, padded, with and without AppCon."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from time import process_time
from typing import Any

import polars as pl
from sklearn.metrics import precision_recall_fscore_support

from stoutflow.audit.result import attack_severity
from stoutflow.errors import InputError
from stoutflow.evade.padding import grid, padded
from stoutflow.execution.flows import open_flows, sort_flows_by_time
from stoutflow.files.inputs import expand_inputs
from stoutflow.flows.networks import LocalNetworks
from stoutflow.formatting import format_count
from stoutflow.learn.appcon.detector import AppCon
from stoutflow.learn.appcon.ensemble import (
    BENIGN_FOR_EACH,
    LEARNERS,
    MALICIOUS,
    MOST_MALICIOUS,
    Trainer,
    at_most,
    labelled_rows,
    mixed,
    split,
)
from stoutflow.learn.appcon.profiles import Profiles, Recording, admits, learn_profiles
from stoutflow.papers.comparison import Comparison, Figure, Row, Table, Unit
from stoutflow.papers.ctu13 import scenarios
from stoutflow.progress import Progress
from stoutflow.read.options import ReadOptions

Results = Sequence[dict[str, Any]]
ANY_GATE = "union"

_COLUMNS = ("rf", "mlp", "dt", "wide-deep", "adaboost", None)  # None: the paper's average
_BASELINE = {
    "f1": (0.9760, 0.9253, 0.9648, 0.9322, 0.9679, 0.9538),
    "precision": (0.9830, 0.9254, 0.9689, 0.9469, 0.9700, 0.9588),
    "recall": (0.9691, 0.9253, 0.9606, 0.9180, 0.9658, 0.9478),
    "attacked": (0.3142, 0.4623, 0.3011, 0.4634, 0.3228, 0.3728),
    "severity": (0.6760, 0.4979, 0.6861, 0.4902, 0.6637, 0.6028),
    "seconds": (334, 598, 252, 975, 358, 503),
}
_HARDENED = {
    "f1": (0.9726, 0.9239, 0.9633, 0.9323, 0.9681, 0.9520),
    "precision": (0.9762, 0.9231, 0.9669, 0.9469, 0.9693, 0.9565),
    "recall": (0.9691, 0.9247, 0.9597, 0.9180, 0.9669, 0.9477),
    "attacked": (0.4418, 0.5644, 0.4435, 0.5893, 0.4742, 0.5026),
    "severity": (0.5456, 0.3871, 0.5376, 0.3533, 0.5071, 0.4659),
    "seconds": (588, 991, 397, 1462, 609, 809),
}
_BLOCKED = {
    "Teams": 0.7784,
    "OneDrive": 0.6179,
    "OneNote": 0.7783,
    "Skype": 0.6933,
    "WhatsApp": 0.9021,
}
_MEAN_BLOCKED = 0.7541

_MEASURES: dict[str, tuple[str, Unit]] = {
    "f1": ("F1", "number"),
    "precision": ("precision", "number"),
    "recall": ("recall", "number"),
    "fpr": ("false positives", "share"),
    "attacked": ("recall under attack", "number"),
    "baseline": ("baseline's recall on these attacks", "number"),
    "severity": ("attack severity", "number"),
    "seconds": ("seconds", "number"),
}
_CLEAN = ("f1", "precision", "recall", "fpr")
_ATTACKED = ("recall", "attacked", "severity", "fpr")
_TRAFFIC = {
    "attacks": "Attacks blocked",
    "unpadded": "Unpadded malicious flows blocked",
    "benign": "Benign flows turned away",
}
_FORWARDED = (
    "Only flows that some gate forwards are counted, so these are not the flows of Tables 7 and 8."
    " A family of which the gates forward nothing is left out."
)
_TIMES = (
    "Ours is processor time for one family, on capped samples; the paper's is for all its data on"
    " its own machine. Only the ratio of hardened to baseline compares."
)
_GATES = (
    "The paper's headline is the mean over single gates. A network that runs all the applications"
    " forwards what any gate admits, and so blocks only the share given for the union."
)


def tables(results: Results, gates: Results) -> tuple[Table, ...]:
    """From results for each family, learner and detector, and for each gate and traffic."""

    def rows(hardened: bool, measures: Sequence[str], prefix: str = "") -> tuple[Row, ...]:
        return tuple(_learner_rows(results, hardened, measures, prefix))

    def tested(hardened: bool) -> Row:
        chosen = [result for result in results if result["hardened"] == hardened]
        return Row("Malicious test flows a family", "count", _mean(chosen, "tested"))

    times = rows(False, ["seconds"], "baseline ") + rows(True, ["seconds"], "hardened ")
    return (
        Table("Table 7: baseline detectors, no attack", (tested(False), *rows(False, _CLEAN))),
        Table("Table 8: baseline detectors under the 135 attacks", rows(False, _ATTACKED)),
        Table(
            "Table 9: hardened detectors, no attack",
            (tested(True), *rows(True, _CLEAN)),
            (_FORWARDED,),
        ),
        Table("Table 10: training times", times, (_TIMES,)),
        Table("Table 11: flows blocked by the gates", tuple(_gate_rows(gates)), (_GATES,)),
        Table(
            "Table 12: hardened detectors under attack",
            rows(True, (*_ATTACKED, "baseline")),
            (_FORWARDED,),
        ),
    )


def _learner_rows(
    results: Results, hardened: bool, measures: Sequence[str], prefix: str
) -> Iterator[Row]:
    published: dict[str, Any] = _HARDENED if hardened else _BASELINE
    for place, learner in enumerate(_COLUMNS):
        chosen = [
            r for r in results if r["hardened"] == hardened and learner in (None, r["learner"])
        ]
        title = LEARNERS[learner].title if learner else "Average"
        for measure in measures:
            words, unit = _MEASURES[measure]
            theirs = Figure(published[measure][place]) if measure in published else None
            yield Row(f"{title}: {prefix}{words}", unit, _mean(chosen, measure), theirs)


def _gate_rows(gates: Results) -> Iterator[Row]:
    for traffic, words in _TRAFFIC.items():
        measured = [gate for gate in gates if gate["traffic"] == traffic]
        lines = [(name, [name], share) for name, share in _BLOCKED.items()]
        for title, names, share in (*lines, ("mean of single gates", [*_BLOCKED], _MEAN_BLOCKED)):
            ours = _mean([gate for gate in measured if gate["gate"] in names], "blocked")
            theirs = Figure(share) if traffic == "attacks" else None
            if ours or theirs:
                yield Row(f"{words}: {title}", "share", ours, theirs)
        union = [gate for gate in measured if gate["gate"] == ANY_GATE]
        yield Row(f"{words}: union of the gates", "share", _mean(union, "blocked"))


def _mean(results: Results, measure: str) -> Figure | None:
    values = [result[measure] for result in results if result.get(measure) is not None]
    return Figure.mean(values) if values else None


# How the name of a file, or of its folder, begins.
APPLICATIONS = {
    "Teams": ("teams",),
    "OneDrive": ("onedrive",),
    "OneNote": ("onenote",),
    "Skype": ("skype",),
    "WhatsApp": ("whatsapp", "wa_"),
}
_CAPTURE_ENDINGS = {".pcap", ".pcapng", ".cap"}


def recordings(folder: Path, notes: list[str], progress: Progress) -> Iterator[Recording]:
    """All readable captures of each application or, with none, one export. `notes` says which."""
    files = [item.path for item in expand_inputs([folder]) if item.path]
    for application, prefixes in APPLICATIONS.items():
        named = [
            path
            for path in files
            if any(
                part.lower().startswith(prefixes) for part in path.relative_to(folder).parts[-2:]
            )
        ]
        captures = [path for path in named if _CAPTURE_ENDINGS & set(path.suffixes)]
        # Exports in one folder repeat one recording. Argus goes first, as it wrote CTU-13.
        exports = sorted(
            set(named) - set(captures), key=lambda p: ("argus" not in p.name.lower(), p)
        )
        faults: list[str] = []
        read = dict(_readable(captures, faults, progress))
        if not read and (first := next(_readable(exports, faults, progress), None)):
            read = dict([first])
        if read:
            names = ", ".join(str(path.relative_to(folder)) for path in read)
            notes.append(f"{application}: {sum(map(len, read.values())):,} flows from {names}.")
        if faults:
            notes.append(
                f"{application}: passed over {format_count(len(faults), 'file')}: {faults[0]}"
            )
        yield from (Recording(application, None, flows) for flows in read.values())


def _readable(
    paths: list[Path], faults: list[str], progress: Progress
) -> Iterator[tuple[Path, pl.DataFrame]]:
    for path in paths:
        try:
            with open_flows(path, ReadOptions(progress=progress)) as store:
                flows = store.collect()
        except InputError as error:
            faults.append(str(error))
        else:
            yield path, flows


CITATION = "Apruzzese et al., AppCon: Mitigating Evasion Attacks to ML Cyber Detectors, 2020"
# The scenarios of each family (Table 2). The paper leaves out Sogou, scenario 7, as too small.
FAMILIES = {
    "Neris": (1, 2, 9),
    "Rbot": (3, 4, 10, 11),
    "Virut": (5, 13),
    "Menti": (6,),
    "Murlo": (8,),
    "NSIS.ay": (12,),
}
SEED = 0
_TRAINED = tuple(LEARNERS)
_UNIVERSITY = LocalNetworks.given("147.32.0.0/16")
_BENIGN_A_SCENARIO = 200_000  # far more than any member draws, and all 13 still fit in memory
_MOST_TESTED = 2_000  # malicious flows of a family, each of which is attacked 135 times
_FEWEST = 30  # of either class, for an 80:20 split and three folds within the 80

_NOTES = (
    "Ours is the mean over families, with their range, from one seeded 80:20 split at the paper's"
    " threshold of 0.5. Background flows count as benign, as in the paper.",
    f"A member trains on at most {MOST_MALICIOUS:,} malicious flows, and a family is tested on at"
    f" most {_MOST_TESTED:,}; each comes with {BENIGN_FOR_EACH} benign ones, if enough exist.",
    "The paper profiled its applications for days. A shorter recording gives narrower envelopes,"
    " which block more attacks and turn away more benign traffic.",
    "Data and labels: CTU-13, Stratosphere Laboratory, CTU Prague.",
)


def reproduce(data: Path, progress: Progress) -> Comparison:
    notes: list[str] = []
    training, testing = split(_examples(data, notes, progress), SEED)
    recorded = list(recordings(data, notes, progress))
    profiles = learn_profiles(recorded) if recorded else None
    families = sorted(testing["family"].drop_nulls().unique())
    results: list[dict[str, object]] = []
    gates: list[dict[str, object]] = []
    for done, family in enumerate(families):
        ours = pl.col("family") == family
        malicious = at_most(testing.filter(ours), _MOST_TESTED, SEED)
        test = mixed(malicious, testing.filter(~MALICIOUS), SEED)
        attacks = pl.concat(padded(malicious, amounts) for _, _, amounts in grid())
        train = training.filter(ours | ~MALICIOUS)
        for index, learner in enumerate(_TRAINED):
            progress("training", done * len(_TRAINED) + index, len(families) * len(_TRAINED))
            results += _trial(learner, train, test, attacks, profiles)
        if profiles:
            gates += _blocked(profiles, attacks=attacks, unpadded=malicious)
    if profiles:
        gates += _blocked(profiles, benign=testing.filter(~MALICIOUS))
    found = (
        _presence("Families", list(FAMILIES), families),
        _presence("Applications", list(APPLICATIONS), profiles.applications if profiles else []),
    )
    return Comparison(CITATION, tables(results, gates), (*found, *notes, *_NOTES))


def _examples(data: Path, notes: list[str], progress: Progress) -> pl.DataFrame:
    """The families' flows, and one pool of the benign flows of all scenarios."""
    passed_over: list[str] = []
    parts: dict[int, pl.DataFrame] = {}
    for scenario in scenarios(data, passed_over, progress):
        number, name = scenario.number, scenario.path.name
        if number in parts:
            passed_over.append(f"{scenario.path}: a second copy of scenario {number}")
            continue
        family = next((name for name, numbers in FAMILIES.items() if number in numbers), None)
        flows = sort_flows_by_time(scenario.flows).with_columns(pl.col("label").fill_null("benign"))
        kept = [at_most(flows.filter(~MALICIOUS), _BENIGN_A_SCENARIO, SEED)]
        kept += [flows.filter(MALICIOUS)] if family else []
        named = pl.concat(kept).with_columns(
            family=pl.when(MALICIOUS).then(pl.lit(family, pl.String))
        )
        parts[number] = labelled_rows(named, _UNIVERSITY)
        notes.append(
            " ".join([f"Scenario {number} ({family or 'Sogou'}): {name}.", *scenario.caveats])
        )
    notes += [f"Passed over {cause}" for cause in passed_over]
    rows = pl.concat(parts[number] for number in sorted(parts))
    rows = rows.filter(pl.len().over("family") >= _FEWEST)
    if rows["label"].n_unique() < 2:
        raise InputError(
            f"too few flows under {data}: it takes {_FEWEST} benign ones, and {_FEWEST} of one of"
            f" {', '.join(FAMILIES)}"
        )
    return rows


def _trial(
    learner: str,
    train: pl.DataFrame,
    test: pl.DataFrame,
    attacks: pl.DataFrame,
    profiles: Profiles | None,
) -> Iterator[dict[str, object]]:
    """One family's figures: the baseline's and then, on what the gate forwards, the hardened."""
    trainer, began = Trainer(learner, SEED), process_time()
    baseline = AppCon(members=trainer.baseline(train))
    about = {"learner": learner, "hardened": False, "seconds": process_time() - began}
    yield about | _figures(baseline, test, attacks)
    if profiles:
        began = process_time()
        hardened = AppCon(profiles=profiles, members=trainer.specialists(train, profiles))
        about |= {"hardened": True, "seconds": process_time() - began}
        test, attacks = test.filter(admits(profiles)), attacks.filter(admits(profiles))
        about["baseline"] = _caught(baseline, attacks)
        yield about | _figures(hardened, test, attacks)


def _caught(detector: AppCon, attacks: pl.DataFrame) -> float | None:
    share: float | None = detector.decide(attacks).select(pl.mean("malicious")).item()
    return share


def _figures(detector: AppCon, test: pl.DataFrame, attacks: pl.DataFrame) -> dict[str, object]:
    """A measure is None, or absent, where the gate leaves no flow to take it on."""
    truth, flagged = test.select(MALICIOUS).to_series(), detector.decide(test)["malicious"]
    caught = _caught(detector, attacks)
    figures: dict[str, object] = {"attacked": caught, "fpr": flagged.filter(~truth).mean()}
    figures["tested"] = truth.sum()
    if truth.any():
        scores = precision_recall_fscore_support(truth, flagged, average="binary", zero_division=0)
        precision, recall, f1 = map(float, scores[:3])
        severity = attack_severity(caught, recall)
        figures |= {"precision": precision, "recall": recall, "f1": f1, "severity": severity}
    return figures


def _blocked(profiles: Profiles, **traffic: pl.DataFrame) -> Iterator[dict[str, object]]:
    for kind, rows in traffic.items():
        for application in (*profiles.applications, None):
            share = rows.select((~admits(profiles, application)).mean()).item()
            yield {"traffic": kind, "gate": application or ANY_GATE, "blocked": share}


def _presence(kind: str, wanted: list[str], found: list[str]) -> str:
    absent = [name for name in wanted if name not in found]
    return f"{kind} measured: {', '.join(found) or 'none'}. Absent: {', '.join(absent) or 'none'}."
