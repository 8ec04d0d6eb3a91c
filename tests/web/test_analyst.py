"""An analyst's work on the triage page, in a real browser."""

import os
import subprocess
from contextlib import contextmanager

import pytest
from command import forked
from playwright.sync_api import expect
from triaged import CUSTOMERS, IMPLANT, INFECTED, SUPPLIER, first_day, second_day
from zeek import serious

import stoutflow
from stoutflow.state.migration import open_state


@contextmanager
def run_command(*args, **environment):
    words = [*forked(), *map(str, args)]
    with subprocess.Popen(
        words, stdout=subprocess.PIPE, text=True, env=os.environ | environment
    ) as process:
        try:
            yield process.stdout.readline().strip()
        finally:
            process.terminate()


def open_finding(page, url, host):
    page.goto(f"{url}?status=all")
    page.locator(".row", has=page.get_by_role("link", name=host, exact=True)).locator(
        ".open"
    ).click()


def test_from_the_queue_to_decisions_that_a_scan_obeys(browser, url, state, tmp_path):
    page = browser.page
    browser.open(url)
    assert browser.texts("h1") == ["4 findings await a decision"]
    assert browser.texts(".incident h2 > a") == ["Incident: 3 hosts"]
    assert "The latest traffic is" in browser.texts("#fresh")[0]

    open_finding(page, url, CUSTOMERS[0])
    assert f"{SUPPLIER} is not among the top million sites." in browser.texts(".reasons dd")
    assert browser.texts(".users td.address") == CUSTOMERS[1:]
    assert len(browser.texts(".single tbody tr")) == 12 * 12
    assert SUPPLIER in browser.texts(".lookups td")
    assert page.locator(".sizes path").first.evaluate("path => path.getBBox().width") > 900

    page.fill("#note", "Our accounts package")
    page.get_by_role("button", name="Harmless").click()
    assert browser.texts(".scope summary") == [
        f"Hides {n} now" for n in ("1 finding",) * 2 + ("3 findings",)
    ]
    page.check("[value=network]")
    page.select_option("[name=expires]", "30d")
    page.get_by_role("button", name="Save as harmless").click()
    expect(page.locator("h1")).to_have_text("1 finding awaits a decision")

    open_finding(page, url, INFECTED)
    page.get_by_role("button", name="Malicious").click()
    expect(page.locator("h1")).to_contain_text("No serious finding")
    report = stoutflow.scan(second_day().write(tmp_path / "logs"), state=state)
    statuses = {item.selector.host: item.status for item in serious(report)}
    assert statuses == {INFECTED: "malicious", **dict.fromkeys(CUSTOMERS, "harmless")}

    page.get_by_role("link", name="Decisions").click()
    assert browser.texts(".note") == ["Our accounts package"]
    with page.expect_download() as saved:
        page.get_by_role("link", name="an allow file").click()
    assert f"name={SUPPLIER} " in saved.value.path().read_text()
    page.get_by_role("button", name="Undo decision 1").click()
    page.get_by_role("link", name="Queue").click()
    expect(page.locator("h1")).to_have_text("3 findings await a decision")
    assert browser.complaints() == []


def test_it_works_by_keyboard_alone(browser, url):
    page, press = browser.page, browser.page.keyboard.press
    browser.open(url)
    press("/")
    page.keyboard.type("tcp/8443\n")
    expect(page.locator(".row")).to_have_count(1)
    for key in ("j", "Enter"):
        press(key)
    page.wait_for_url("**/finding?id=*")
    press("d")
    page.keyboard.type("just a quick kind of note")  # holds every shortcut's letter
    for key in ("Tab", "Tab", "Tab", "Enter"):
        press(key)
    expect(page.locator(".saved")).to_contain_text("Malicious")
    browser.open(f"{url}decisions")
    assert browser.texts(".note") == ["just a quick kind of note"]


def test_addresses_and_names_lead_to_their_pages(browser, url):
    page = browser.page
    open_finding(page, url, INFECTED)
    page.locator(".story").get_by_role("link", name=IMPLANT).click()
    assert browser.texts("#users td.address") == [INFECTED]
    page.locator("#names").get_by_role("link", name="203.0.113.9").first.click()
    assert f"a.{IMPLANT}" in browser.texts("#names td")
    page.locator("#users").get_by_role("link", name=INFECTED).click()
    assert browser.texts("#targets td.address")[0] == IMPLANT
    assert len(browser.texts("#findings .row")) >= 1


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_every_page_fits_a_narrow_window_in_either_scheme(browser, url, scheme):
    browser.page.emulate_media(color_scheme=scheme)
    browser.open(url, 360)
    links = browser.evaluate("[...document.links].map(link => link.href)")
    for address in {link.partition("?")[0]: link for link in links}.values():
        browser.open(address, 360)
        assert browser.evaluate("document.documentElement.scrollWidth") <= 360, address
        paper = browser.evaluate("getComputedStyle(document.body).backgroundColor")
        assert (paper == "rgb(255, 255, 255)") == (scheme == "light")
    browser.page.emulate_media(color_scheme="light")


def test_two_people_who_decide_at_once_both_reach_the_log(browser, url):
    first, second = browser.page, browser.another().page
    for page in (first, second):
        open_finding(page, url, INFECTED)
    first.get_by_role("button", name="Undecided").click()
    second.get_by_role("button", name="Malicious").click()
    expect(second.locator(".saved")).to_contain_text("Someone else decided")
    second.close()
    browser.open(f"{url}decisions")
    assert browser.texts(".log b") == ["Malicious", "Undecided"]


def test_an_incident_exports_as_a_file_that_opens_alone(browser, url, tmp_path):
    browser.open(url)
    browser.page.get_by_role("link", name="Incident: 3 hosts").click()
    with browser.page.expect_download() as saved:
        browser.page.get_by_role("link", name="Export as one file").click()
    saved.value.save_as(path := tmp_path / "incident.html")
    browser.page.get_by_role("button", name="All 3 are malicious").click()
    expect(browser.page.locator(".log b")).to_have_text(["Malicious"] * 3)
    browser.open(path)
    assert sorted(browser.texts("h3 .address")) == CUSTOMERS
    assert (len(browser.requests()), browser.complaints()) == (1, [])
    assert not any(
        part in path.read_text() for part in (url.split("/")[3], "<a ", "<form", "<script")
    )


def test_attacks_from_outside_are_one_group_and_a_host_is_judged_at_once(browser, serve, tmp_path):
    logs, unanswered = first_day(), {"conn_state": "S0", "history": "S", "resp_pkts": 0}
    unanswered |= {"sent": 120, "orig_pkts": 2}
    for n in range(200):
        logs.connect(n, f"10.0.1.{n}", 445, INFECTED, received=0, **unanswered)
        for scanner in ("198.51.100.1", "198.51.100.2"):
            logs.connect(n, f"10.0.0.{n + 1}", 80, scanner, received=0, **unanswered)
    logs.scan(tmp_path, state=tmp_path / "state")
    with serve(tmp_path / "state") as url:
        browser.open(f"{url}?severity=low")
        assert browser.texts("h1") == ["5 findings await a decision"]
        browser.page.get_by_role("link", name="From outside: 2 addresses").click()
        expect(browser.page.locator(".row")).to_have_count(2)
        browser.open(url)
        browser.page.get_by_role("link", name=f"Host {INFECTED}").click()
        browser.page.get_by_role("button", name="All 2 are malicious").click()
        expect(browser.page.locator(".log b")).to_have_text(["Malicious"] * 2)


def test_page_awaits_the_first_scan_then_shows_updates_and_disconnection(
    browser, serve, scanned, tmp_path
):
    with open_state(state := tmp_path / "new"):
        pass
    page = browser.another().page
    page.add_init_script("const every = setInterval; setInterval = (work) => every(work, 200)")
    with serve(state) as url:
        page.goto(url)
        expect(page.locator("h1")).to_have_text("Waiting for the first scan")
        with run_command("watch", scanned / "logs", "--state", state):  # until its first alert
            expect(page.locator("h1")).to_contain_text("4 findings", timeout=30_000)
    expect(page.locator("#lost")).to_be_visible(timeout=10_000)
    page.close()


def test_empty_and_failed_views_give_advice(browser, url, state):
    for address, advice in {
        "?q=nowhere": "Show all findings",
        "host?ip=192.0.2.1": "Check the spelling",
        "finding?id=0": "no finding with the id",
        "?page=x": "whole number",
        "nothing": "Check the address",
    }.items():
        browser.open(url + address)
        assert advice in browser.texts(".empty")[0]
    next(state.glob("conversations/*/*")).unlink()
    browser.open(f"{url}host?ip={INFECTED}")
    assert INFECTED in browser.texts("h1")[0]
    (state / "state.db").write_bytes(b"PAR1" * 1000)
    browser.open(f"{url}host?ip={INFECTED}")
    assert "restore it" in browser.texts(".empty")[0]


def test_decisions_without_a_state_survive_a_restart(browser, scanned, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    environment = {"XDG_STATE_HOME": str(tmp_path), "TMPDIR": str(scratch)}
    with run_command("serve", scanned / "logs", **environment) as first:
        open_finding(browser.page, first, INFECTED)
        browser.page.get_by_role("button", name="Malicious").click()
        expect(browser.page.locator(".saved")).to_be_visible()
    with run_command("serve", scanned / "logs", **environment) as second:
        browser.open(second)
        assert browser.texts("h1") == ["3 findings await a decision"]
    assert first.split("/")[3] != second.split("/")[3]
    assert not list(scratch.iterdir())


def test_demo_has_history_and_decisions(browser):
    with run_command("demo", "--serve") as url:
        browser.open(url)
        assert "Synthetic data" in browser.texts("header")[0]
        assert browser.texts(".tile")[-2:] == ["1judged malicious", "1judged harmless"]
        assert browser.texts(".incident")
