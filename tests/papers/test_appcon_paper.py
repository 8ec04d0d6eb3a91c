import pytest
from traffic import flow, table

from stoutflow import papers
from stoutflow.errors import InputError
from stoutflow.papers.appcon import recordings
from stoutflow.report.table import write_table

HEADER = (
    "StartTime,Dur,Proto,SrcAddr,Sport,Dir,DstAddr,Dport,State,TotPkts,TotBytes,SrcBytes,Label\n"
)


def write_scenario(folder, bots=50):
    """Synthetic: the bot's flows last 3 s, and benign ones 4 s or, one in two, 50 s."""
    kinds = [(3, "From-Botnet-V47-TCP")] * bots + [(4, "Background"), (50, "Background")] * 250
    (folder / "six.binetflow").write_text(
        HEADER
        + "".join(
            f"2011/08/16 10:00:00.5,{seconds},tcp,147.32.84.1,40000,->,192.0.{n // 250}.{n % 250},"
            f"25,FSPA_FSPA,11,1600,700,flow={label}\n"
            for n, (seconds, label) in enumerate(kinds)
        )
    )


def write_application(path, *seconds):
    path.parent.mkdir(exist_ok=True)
    rows = [flow(60 * each, duration=float(each)) for each in seconds]
    write_table(iter([table(rows)]), path.with_suffix(".csv"))
    path.with_suffix(".csv").rename(path)


def test_figures_that_can_be_worked_out_by_hand(tmp_path, monkeypatch):
    monkeypatch.setattr("stoutflow.papers.appcon._TRAINED", ["dt"])
    write_scenario(tmp_path)
    write_application(tmp_path / "teams" / "flows.csv", 1, 5)
    write_application(tmp_path / "skype.csv", 10, 30)
    result = papers.reproduce("appcon", tmp_path)
    assert [table.title.split(":")[0] for table in result.tables] == [
        f"Table {n}" for n in range(7, 13)
    ]
    clean, attacked, _, _, gates, hardened = (
        {row.measure: row.ours and row.ours.value for row in table.rows} for table in result.tables
    )
    assert clean["Decision tree: F1"] == 1
    assert clean["Decision tree: false positives"] == 0
    # The tree reads only time, or a rate, so at least the 8 groups that add time evade it.
    assert attacked["Decision tree: attack severity"] >= 7 / 15
    # Only padding of time alone can conform: +1 and +2 s for one, +10 and +15 s for the other.
    assert gates["Attacks blocked: mean of single gates"] == pytest.approx(1 - 2 / 135)
    assert gates["Attacks blocked: union of the gates"] == pytest.approx(1 - 4 / 135)
    assert gates["Attacks blocked: WhatsApp"] is None
    assert gates["Benign flows turned away: Skype"] == 1
    assert 0.35 < gates["Benign flows turned away: union of the gates"] < 0.65
    assert hardened["Decision tree: recall under attack"] == 0
    assert hardened["Decision tree: baseline's recall on these attacks"] == 0
    assert result.notes[:2] == (
        "Families measured: Menti. Absent: Neris, Rbot, Virut, Murlo, NSIS.ay.",
        "Applications measured: Skype, Teams. Absent: OneDrive, OneNote, WhatsApp.",
    )


def test_a_readable_capture_is_preferred_to_one_export(tmp_path):
    for name in ("teams", "skype"):
        write_application(tmp_path / name / "a.csv", 1)
        write_application(tmp_path / name / "b.csv", 1, 2)
    write_application(tmp_path / "teams.pcap", 1, 2, 3)
    (tmp_path / "skype.pcap").write_text("not a capture")
    notes = []
    found = recordings(tmp_path, notes, lambda *_: None)
    assert [(each.application, each.flows.height) for each in found] == [("Teams", 3), ("Skype", 1)]
    assert "skype.pcap" in notes[-1]


def test_too_small_a_family_is_refused(tmp_path):
    write_scenario(tmp_path, bots=5)
    with pytest.raises(InputError, match="too few flows"):
        papers.reproduce("appcon", tmp_path)
