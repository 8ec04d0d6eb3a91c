import numpy as np
import polars as pl
import pytest
from asnm_tables import npbo_columns, synthetic_npbo, write_rows

from stoutflow import papers
from stoutflow.errors import InputError
from stoutflow.papers.obfuscation import experiments
from stoutflow.papers.obfuscation.corpus import Corpus, from_captures, from_table
from stoutflow.papers.obfuscation.experiments import CLASSIFIERS
from stoutflow.papers.obfuscation.tables import TABLE_3, TABLE_5A, TABLE_5B
from stoutflow.progress import no_progress


def copied_noise(connections=60, instances=(None, "a", "k", "l")):
    """Synthetic: labels that no feature predicts, on exact copies of each connection."""
    number = np.repeat(np.arange(connections), len(instances))
    instance = pl.Series(instances * connections)
    facts = pl.DataFrame({"connection": number, "malicious": number % 2 == 0, "instance": instance})
    features = pl.DataFrame(np.random.default_rng(0).normal(size=(connections, 200))[number])
    facts = facts.with_columns(obfuscated=instance.is_not_null(), service=pl.lit("any"))
    return Corpus("noise", features, facts)


def test_neither_copies_nor_selection_leak_into_the_score():
    corpus = copied_noise()
    for flagged in experiments.cross_validate(corpus, lambda: None).aware.values():
        assert (flagged == corpus.malicious).mean() < 0.68  # chance is 0.5, give or take 0.065


def test_what_is_left_out_reaches_neither_selection_nor_training(monkeypatch):
    corpus, chosen_on = copied_noise(), []

    class Spy:
        def flags(self, corpus, train, test):
            seen, tested = corpus.facts[train], corpus.facts[test]
            assert not set(seen["connection"]) & set(tested["connection"])
            return (
                ~corpus.where("instance", seen["instance"].drop_nulls())[test]
                & corpus.obfuscated[test]
            )

    def select(corpus, rows):
        chosen_on.append(set(corpus.facts["instance"][rows]) - {None})

    monkeypatch.setattr(experiments, "select", select)
    monkeypatch.setattr(experiments, "tune", lambda *_: {"SVM": Spy()})
    instances, techniques = experiments.leave_one_out(corpus, lambda: None)
    assert (list(instances), list(techniques)) == (["a", "k", "l"], ["a", "kl"])
    assert chosen_on == [{"k", "l"}, {"a"}] * 3
    for letters, flags in (instances | techniques).items():
        assert (flags["SVM"] == corpus.where("instance", letters)).all()


def test_a_synthetic_npbo_is_evaded_and_then_learned(data, tmp_path, monkeypatch):
    monkeypatch.setattr(experiments, "_UNKNOWN_FOLDS", 2)
    write_rows(tmp_path / "any name.csv", synthetic_npbo(npbo_columns(data)))
    result = papers.reproduce("obfuscation", tmp_path)
    assert all(table.title.startswith("ASNM-NPBO") for table in result.tables)
    rows = {
        (table.title.split(": ")[1].split(",")[0], row.measure): row
        for table in result.tables
        for row in table.rows
    }
    for name in CLASSIFIERS:
        assert rows["Table 3", f"{name}: recall"].ours.value == 1
        assert rows["Table 4", f"{name}: recall, obfuscated only"].ours.value == 0
        assert rows["Table 5b", f"{name}: recall"].ours.value == 1
        assert rows["Table 5b", f"{name}: false positives"].ours.value == 0
    # The paper's own averages over its classifiers.
    assert rows["Table 6a", "(n) recall"].published.value == pytest.approx(0.6519, abs=1e-4)
    assert rows["Table 6b", "(k, l, m, n) recall"].published.value == pytest.approx(0.813, abs=1e-4)
    assert rows["Table 7", "Apache: evaded, of 34"].published.value == pytest.approx(
        0.5963, abs=1e-4
    )
    assert rows["Table 6b", "(k, l, m, n) recall"].ours.value == 1
    assert rows["Table 7", "Apache: evaded, of 34"].ours.value == 1
    assert rows["Table 8", "DL: SigPktLenOut, in 5 of 5 folds"].ours.value == 1


def test_published_average_recalls_follow_from_their_parts():
    for table in (TABLE_3, TABLE_5A, TABLE_5B):
        mean = (np.array(table["recall"]) + 100 - table["false positives"]) / 2
        np.testing.assert_allclose(mean, table["average recall"], atol=0.011)


def test_tun_is_labelled_as_other_data_and_its_repeated_rows_are_copies(data):
    corpus = from_table(data / "tables/asnm/ASNM-TUN.csv.xz")
    assert not corpus.published
    assert corpus.notes[0].startswith("Not the paper's data")
    assert corpus.facts["connection"][392] == corpus.facts["connection"][384]
    assert corpus.facts["instance"].is_null().all()


def test_a_stand_in_has_copies_of_both_classes(data):
    captures = [data / "captures/apps" / name for name in ("netflix.pcap", "webex.pcap")]
    corpus = from_captures(captures, no_progress)
    copies = corpus.facts.group_by("connection").agg(
        pl.col("instance").drop_nulls().n_unique(), pl.col("malicious").n_unique()
    )
    assert (set(copies["instance"]), set(copies["malicious"])) == ({4}, {1})
    assert not corpus.published
    assert not [name for name in corpus.features.columns if "TTL" in name]


def test_too_little_data_is_refused(tmp_path):
    (tmp_path / "notes.txt").write_text("nothing")
    with pytest.raises(InputError, match="it needs ASNM-NPBO"):
        papers.reproduce("obfuscation", tmp_path)
    with pytest.raises(InputError, match="4 legitimate connections, and 10 are needed"):
        copied_noise(8)
