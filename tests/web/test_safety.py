"""The triage page keeps the traffic from other users and other sites, and shows text as text."""

import http.client
import re
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import urlencode, urlsplit

import psutil
import pytest
from triaged import HOSTILE, IMPLANT, INFECTED

from stoutflow.errors import InputError
from stoutflow.run.review import Review
from stoutflow.web.server import listening


def send_request(url, form=None, **headers):
    parts = urlsplit(url)
    connection = http.client.HTTPConnection(parts.netloc)
    body = form and urlencode(form)
    connection.request("POST" if form else "GET", f"{parts.path}?{parts.query}", body, headers)
    reply = connection.getresponse()
    return reply.status, reply.read().decode(), reply.headers


def get_form(url):
    finding = re.search(r"finding\?id=(\w+)", send_request(f"{url}?q={IMPLANT}")[1])[1]
    token = re.search(
        r'name="token" value="([^"]+)"', send_request(f"{url}finding?id={finding}")[1]
    )[1]
    return {"finding": finding, "verdict": "malicious", "token": token}


def test_it_listens_on_loopback_alone_and_names_a_busy_port(url):
    port = urlsplit(url).port
    actual = (c.laddr for c in psutil.Process().net_connections() if c.status == "LISTEN")
    assert [address.ip for address in actual if address.port == port] == ["127.0.0.1"]
    with pytest.raises(InputError, match="another --port"), listening(port):
        pass


def test_nothing_is_shown_without_the_secret(browser, url):
    root, secret = url.rsplit("/", 2)[:2]
    assert len(secret) >= 32
    for path in ("/", "/version", "/allow.txt", f"/{secret[:-1]}/", f"/{secret}x/", "/%ff/"):
        assert browser.page.goto(root + path).status == 403
        assert INFECTED not in browser.page.content()
    browser.open(url)
    assert INFECTED in browser.page.content()
    assert browser.page.context.cookies() == []  # which other ports would be sent too


def test_only_its_own_host_names_and_origins_are_served(serve, state, url):
    hosts = {"localhost:9": 200, "[::1]:9": 200, "rebound.example": 403, "localhost.example": 403}
    assert {host: send_request(url, Host=host)[0] for host in hosts} == hosts
    for origin in ("null", "http://127.0.0.1:9", "https://triage.example"):
        assert send_request(url, Origin=origin)[0] == 403
    with serve(state, "https://triage.example/") as behind:
        assert (
            send_request(behind, Host="triage.example", Origin="https://triage.example")[0] == 200
        )
        assert send_request(behind, Host="triage.example", Origin="http://triage.example")[0] == 403


def test_a_change_needs_a_post_with_the_forms_token(url, state):
    form = get_form(url)
    assert send_request(f"{url}decide?{urlencode(form)}")[0] == 405
    for token in ("", "x", url.split("/")[3]):
        assert send_request(f"{url}decide", form | {"token": token})[0] == 403
    assert send_request(f"{url}decide", form | {"note": "x" * 70_000})[0] == 413
    for wrong in ({"note": "x" * 2001}, {"verdict": "x"}, {"scope": "x"}, {"expires": "1d"}):
        assert send_request(f"{url}decide", form | wrong)[0] == 400
    assert Review(state).get_snapshot().decisions.log == ()
    assert send_request(f"{url}decide", form)[0] == 303


def test_another_site_can_neither_post_nor_frame_it_even_with_both_secrets(browser, url, state):
    fields = "".join(
        f'<input name="{key}" value="{value}">' for key, value in get_form(url).items()
    )
    page = f'<iframe src="{url}"></iframe><form method="post" action="{url}decide">{fields}<button>'

    class Other(BaseHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(f"HTTP/1.0 200 OK\r\nContent-Type: text/html\r\n\r\n{page}".encode())

    with HTTPServer(("127.0.0.1", 0), Other) as other:
        threading.Thread(target=other.serve_forever, daemon=True).start()
        browser.open(f"http://127.0.0.1:{other.server_port}/")
        assert INFECTED not in browser.page.frames[1].content()
        browser.page.click("button")
        other.shutdown()
    assert "Another site" in browser.page.inner_text("body")
    assert Review(state).get_snapshot().decisions.log == ()


def test_the_policy_stops_any_other_script_and_is_on_every_reply(browser, url):
    browser.open(url)
    browser.evaluate(
        "document.body.append(Object.assign(document.createElement('script'),"
        " {text: 'window.ran = true'}))"
    )
    assert browser.evaluate("'ran' in window") is False
    for address in (url, f"{url}nothing", f"{url}allow.txt", url[:-5]):
        headers = send_request(address)[2]
        assert headers["Content-Security-Policy"].startswith("default-src 'none'")
        assert (headers["Cache-Control"], headers["Referrer-Policy"]) == ("no-store", "same-origin")


def test_names_and_notes_stay_text_and_nothing_leads_outside(browser, url):
    form = get_form(url)
    send_request(f"{url}decide", form | {"note": f"</textarea>{HOSTILE}", "by": HOSTILE})
    shown = HOSTILE.replace("\u202e", "\\u202e")
    for address in (
        f"finding?id={form['finding']}",
        f"site?name={IMPLANT}",
        f"site?{urlencode({'name': f'{HOSTILE}.{IMPLANT}'})}",
        "host?ip=203.0.113.9",
        "decisions",
    ):
        browser.open(url + address)
        assert shown in browser.page.inner_text("body")
        assert browser.page.locator("img").count() == 0
        links = browser.evaluate("[...document.links].map(link => link.href)")
        assert all(link.startswith(url) for link in (*links, *browser.requests()))
        assert browser.complaints() == []
    browser.open(f"{url}?{urlencode({'q': HOSTILE})}")
    assert browser.page.input_value("#search") == shown
