import re

import pytest
from browser import chromium
from reports import HOSTILE_SHOWN, evidence, host, hostile_report, report

from stoutflow.features.som import SomCell, SomMap
from stoutflow.flows.period import Period
from stoutflow.report.html import write_html


@pytest.fixture(scope="module")
def browser():
    with chromium() as running:
        yield running


@pytest.fixture
def show(browser, tmp_path):
    def open_page(result, width=1200):
        path = tmp_path / "report.html"
        write_html(result, path)
        browser.open(path, width)
        return browser

    return open_page


def test_page_holds_ranking_evidence_map_and_input(show):
    page = show(report())
    assert page.texts("h1") == [
        "Findings on 2 of 3 local hosts: 1 high, 1 medium. Attacks from 1 outside address."
    ]
    assert page.texts("#ranking .badge") == ["high", "medium"]
    lines = [evidence().filter, evidence().selector.show_command(), evidence().label_line]
    assert page.texts("#host-1 .filter") == lines
    assert evidence().summary in page.texts("#host-1 p")
    assert page.texts("#outside .address") == ["198.51.100.66"]
    assert page.texts("#map td") == ["E4", "2", "10.0.0.5, 10.0.0.7", "high"]
    assert page.texts("#hidden td") == ["4", "port=udp/123", "time service", "0", "10.9.9.9", ""]
    assert "2 records: bad address (conn.log:17, conn.log:90)" in page.texts("#input dd")
    targets = page.evaluate("[...document.links].map(a => document.querySelector(a.hash).id)")
    assert targets == ["host-1", "host-2", "outside-1"]


def test_page_is_styled_and_loads_nothing(show):
    page = show(report())
    badge = "getComputedStyle(document.querySelector('.badge.high')).color"
    assert page.evaluate(badge) == "rgb(179, 38, 30)"
    assert len(page.requests()) == 1
    assert page.complaints() == []


def test_policy_stops_a_script(show):
    page = show(report())
    page.evaluate(
        "document.body.append(Object.assign(document.createElement('script'),"
        " {text: 'window.ran = true'}))"
    )
    assert page.evaluate("'ran' in window") is False


def test_bars_stand_where_the_flows_were(show):
    burst = evidence(plot=(0,) * 48 + (9,) * 24 + (0,) * 24)
    page = show(report(hosts=(host(evidence=(burst,)),)))
    box = "(b => [b.x, b.width, b.height])(document.querySelector('.evidence path').getBBox())"
    assert page.evaluate(box) == pytest.approx([48, 24, 100], abs=0.3)


def test_hostile_text_stays_text(show):
    tags = "Array.from(document.querySelectorAll('*'), e => [e.tagName, e.getAttributeNames()])"
    harmless = show(hostile_report("innocuous"))
    structure, text = harmless.evaluate(tags), harmless.texts("body")[0]
    page = show(hostile_report())
    assert page.evaluate(tags) == structure
    assert page.texts("body")[0] == text.replace("innocuous", HOSTILE_SHOWN)
    assert text.count("innocuous") > 25


@pytest.mark.parametrize("width", [375, 800])
@pytest.mark.parametrize("result", [report(), hostile_report("x" * 300)], ids=["usual", "long"])
def test_nothing_overflows(show, result, width):
    assert show(result, width).evaluate("document.documentElement.scrollWidth") <= width


def test_page_prints_on_a_few_sheets(show):
    assert 1 <= len(re.findall(rb"/Type /Page\b", show(report()).pdf())) <= 4


def test_empty_synthetic_scan_of_one_instant(show):
    empty = report(hosts=(), outside=(), som=None, period=Period(0, 0, 0), synthetic=True)
    text = show(empty).texts("body")[0]
    assert "Nothing to rank" in text
    assert "Synthetic data" in text
    assert "1970" not in text


def test_page_stays_small_with_50000_suspects(tmp_path):
    ips = tuple(f"10.1.{n // 256}.{n % 256}" for n in range(50_000))
    pieces = (evidence(peers=ips, ports=tuple(range(65536))),) * 20
    template = host(evidence=pieces)
    hosts = tuple(type(template)(**{**vars(template), "ip": ip}) for ip in ips)
    som = SomMap(0, 1, len(ips), 0, (SomCell(1, 1, len(ips), False, ips),))
    write_html(report(hosts=hosts, outside=hosts, som=som), tmp_path / "large.html")
    text = (tmp_path / "large.html").read_text(encoding="utf-8")
    assert len(text) < 1_500_000
    assert "And 49,800 more with findings" in text
