import json
import os
import re
import ssl
import time
import traceback
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address

import pytest
from command import stoutflow
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from receivers import create_alerts, deliver_alerts, run_web_server
from traffic import beats, flow
from watching import HEADER, LINES, format_row, read_counters

from stoutflow.alerts.eve import stats_event
from stoutflow.alerts.outbox import Outbox
from stoutflow.alerts.sinks import sink_for
from stoutflow.alerts.webhook import defanged
from stoutflow.errors import InputError
from stoutflow.state.migration import open_state

STATS = stats_event({"read": 1}, 2).encode()
OK, BROKEN = "HTTP/1.0 202 Accepted\r\n\r\n", "HTTP/1.0 500 /hook/SECRET\r\n\r\n/hook/SECRET"
CHATS = pytest.mark.parametrize("chat", ["slack", "teams"])


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")


def list_paragraphs(request):
    """The texts after the title, each of which must be of a kind that has no markup."""
    if "blocks" in request.body:
        texts = [block["text"] for block in request.body["blocks"][1:]]
    else:
        (attachment,) = request.body["attachments"]
        assert attachment["contentType"] == "application/vnd.microsoft.card.adaptive"
        texts = [block["inlines"][0] for block in attachment["content"]["body"][1:]]
    assert {text["type"] for text in texts} <= {"plain_text", "TextRun"}
    return [text["text"] for text in texts]


def test_json_gets_a_whole_flood_once_across_a_failure(tmp_path):
    with run_web_server(OK, BROKEN) as (url, requests):
        assert deliver_alerts(tmp_path, f"webhook+{url}", create_alerts(250))[0].list_failures()
        assert not deliver_alerts(tmp_path, f"ecs:webhook+{url}")[0].list_failures()
    taken = [event for request in (requests[0], *requests[2:]) for event in request.body["events"]]
    assert [int(event["stoutflow"]["id"]) for event in taken] == list(range(250))
    assert "event_type" in taken[0] and "ecs" in taken[-1]
    assert requests[0].path == "/hook/SECRET?sig=SECRET"
    assert requests[0].headers["Content-Type"] == "application/json"


@CHATS
def test_a_flood_is_one_message_and_the_rest_is_counted(tmp_path, chat):
    with run_web_server(BROKEN) as (url, requests):
        deliver_alerts(tmp_path, f"{chat}+{url}", create_alerts(2995), STATS)
        assert read_counters(tmp_path) == {}
        _, log_messages = deliver_alerts(
            tmp_path, f"{chat}+{url}", create_alerts(5, severity="medium", score=0.5)
        )
        deliver_alerts(tmp_path, f"{chat}+{url}", STATS)
    assert len(requests) == 2
    *shown, rest = list_paragraphs(requests[1])
    assert len(shown) == 10 and shown[0].endswith("(finding 2994)")
    assert rest.startswith("Not shown: 2,990 alerts on 1 host, 2,985 high.")
    assert "2,990 alerts" in log_messages[0]
    assert read_counters(tmp_path) == {"alerts_held_back": 2990}


def test_a_chat_gets_a_message_a_minute_and_one_on_stopping():
    with run_web_server() as (url, requests), open_state(None) as state:
        outbox = Outbox(state, {"alerts": sink_for(f"slack+{url}")}, pytest.fail)
        for _ in range(4):
            outbox.post("alerts", create_alerts())
            state.commit()
            outbox.deliver()
        assert len(requests) == 1 and not outbox.pending_outputs
        outbox.deliver(is_last_attempt=True)
    assert [len(list_paragraphs(request)) for request in requests] == [1, 3]


@CHATS
def test_observed_text_neither_links_nor_mentions(tmp_path, chat):
    name = "<!channel> <@U1> @here <at>Al</at> [x](https://bad.example/) {{DATE(1)}} \u202e\n\udc80"
    with run_web_server() as (url, requests):
        deliver_alerts(
            tmp_path, f"{chat}+{url}", create_alerts(host_name=name, summary=f"It asked for {name}")
        )
    (text,) = list_paragraphs(requests[0])
    assert text.count("bad[.]example") == 2 and text.isprintable()
    assert not re.search(r"[<>@{]|://|\]\(", text)
    assert json.dumps(requests[0].body).count("channel") == 2  # so not in the parsed title


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("every 2.2 min (1,200.5 B). No", "every 2.2 min (1,200.5 B). No"),
        ("to 203.0.113.9.", "to 203[.]0[.]113[.]9."),
        ("1.2.example 1.2a a\u3002example", "1[.]2[.]example 1[.]2a a[.]example"),
    ],
)
def test_names_and_addresses_are_defanged_but_not_numbers(text, shown):
    assert defanged(text) == shown


@CHATS
@pytest.mark.parametrize("letter", ["&", "\U0001f600", "\x00"])
def test_the_longest_message_fits(tmp_path, chat, letter):
    with run_web_server() as (url, requests):
        deliver_alerts(tmp_path, f"{chat}+{url}", create_alerts(11, summary=letter * 5000))
    assert max(map(len, list_paragraphs(requests[0]))) <= 3000
    assert chat == "slack" or requests[0].size < 28_000


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (BROKEN, "HTTP 500 Internal Server Error"),
        ("HTTP/1.0 302 Found\r\nLocation: /SECRET\r\n\r\n", "redirects are not followed"),
        ("HTTP/1.0 307 Again\r\nLocation: /SECRET\r\n\r\n", "redirects are not followed"),
        (OK + "Microsoft Teams endpoint returned HTTP error 429", "HTTP 429"),
        ("POST /hook/SECRET\r\n", "no valid HTTP answer"),
        ("", "no valid HTTP answer"),
    ],
)
def test_failure_is_logged_without_the_url(answer, cause):
    with run_web_server(answer) as (url, requests), pytest.raises(OSError, match=cause) as caught:
        sink_for(f"teams+{url}").append(create_alerts())
    assert len(requests) == 1
    assert not re.search(r"SECRET|127\.0", "".join(traceback.format_exception(caught.value)))


def test_retries_back_off_and_follow_retry_after():
    pauses = []
    with run_web_server(BROKEN, BROKEN, "HTTP/1.0 429 No\r\nRetry-After: 90\r\n\r\n") as (url, _):
        sink = sink_for(f"slack+{url}")
        for _ in range(3):
            with pytest.raises(OSError):
                sink.append(create_alerts())
            pauses.append(sink.not_before - time.monotonic())
    assert pauses == pytest.approx([2, 4, 90], abs=0.9)


@pytest.mark.parametrize(
    "name",
    [
        "https://127.0.0.1/SECRET",
        "slak+https://127.0.0.1/SECRET",
        "slack+https:/127.0.0.1/SECRET",
        "slack+127.0.0.1/SECRET",
        "slack+https://127.0.0.1:SECRET/",
        "slack+https://[SECRET/",
        "slack+https://127.0.0.1/SECRET x",
        "webhook+file:///SECRET",
        "ecs:slack+https://127.0.0.1/SECRET",
    ],
)
def test_a_mistyped_address_is_refused_unquoted(name):
    with pytest.raises(InputError) as caught:
        sink_for(name)
    assert "SECRET" not in "".join(traceback.format_exception(caught.value))


def test_flows_do_not_go_to_a_webhook():
    with open_state(None) as state, pytest.raises(InputError, match="only alerts"):
        Outbox(state, {"flows": sink_for("slack+http://127.0.0.1/")}, print)


def test_https_needs_a_trusted_certificate_and_carries_a_password(tmp_path, monkeypatch):
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name, day = x509.Name.from_rfc4514_string("CN=test"), timedelta(1)
    loopback = x509.SubjectAlternativeName([x509.IPAddress(ip_address("127.0.0.1"))])
    draft = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    certificate = draft.add_extension(loopback, False).sign(key, hashes.SHA256())
    pem, plain = serialization.Encoding.PEM, serialization.NoEncryption()
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, plain)
    (tmp_path / "pem").write_bytes(secret + certificate.public_bytes(pem))
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "pem")
    with run_web_server(tls=tls) as (url, requests):
        sink = sink_for("webhook+" + url.replace("//", "//me:p%40ss@"))
        with pytest.raises(OSError, match=r"^TLS failed \(CERTIFICATE_VERIFY_FAILED\)$"):
            sink.append(create_alerts())
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "pem"))
        sink.append(create_alerts())
    assert [request.headers["Authorization"] for request in requests] == ["Basic bWU6cEBzcw=="]


def test_commands_read_the_secret_indirectly_and_never_print_it(tmp_path):
    more = (
        flow(at, f"10.0.3.{n}", f"192.0.2.{n}", 4000 + n)
        for n in range(1, 13)
        for at in beats(100 + 7 * n)
    )
    (tmp_path / "log.csv").write_text(HEADER + "".join(sorted([*LINES, *map(format_row, more)])))
    out, arguments = tmp_path / "out", ("log.csv", "--state", "out/state")
    out.mkdir()
    with run_web_server(*[BROKEN] * 99) as (url, refused):
        (tmp_path / "config").write_text(f'alerts = "slack+{url}"')
        configured = ("--config", "config", "watch")
        runs = [
            stoutflow(*configured, "--help", cwd=tmp_path),
            stoutflow(*configured, *arguments, "--once", code=2, cwd=tmp_path),
        ]
    assert refused and "cannot write alerts to the Slack webhook: HTTP 500" in runs[1].stderr
    written = [path.read_bytes() for path in out.rglob("*.*")]
    with run_web_server() as (url, requests):
        env = os.environ | {"STOUTFLOW_ALERTS": f"teams+{url}"}
        runs.append(stoutflow("scan", *arguments, "--json", "out/scan.json", env=env, cwd=tmp_path))
    (request,) = requests
    assert "[.]" in list_paragraphs(request)[0]
    kept = read_counters(out / "state")
    assert kept["alerts_held_back"] == kept["alerts"] - 10 > 0
    assert "A flood of alerts" in runs[2].stdout
    written += [path.read_bytes() for path in out.rglob("*.*")]
    assert b"SECRET" not in b"".join(written)
    assert not any("SECRET" in run.stdout + run.stderr for run in runs)
