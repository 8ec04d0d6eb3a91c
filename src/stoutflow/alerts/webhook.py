"""Alerts posted to a webhook. Its address is a secret, even the host, and is in no message."""

import html
import json
import re
import ssl
import time
from base64 import b64encode
from collections.abc import Sequence
from http.client import HTTPException, responses
from typing import Any
from urllib import request
from urllib.error import URLError
from urllib.parse import unquote_to_bytes, urlsplit

from stoutflow.alerts.delivery import Shortfall, Sink
from stoutflow.alerts.eve import parsed
from stoutflow.errors import InputError
from stoutflow.formatting import format_count
from stoutflow.report.text import plain

MOST_SHOWN = 10
_LONGEST = 550  # characters of one alert: escaped, under Slack's 3,000; ten, under Teams's 28 kB
# Browsers take the three wide stops for dots too. A number such as 2.5 stays as it is.
_NUMBER_OR_DOT = re.compile(
    r"((?<![^\s(])[\d,]+\.\d+(?![.\u3002\uff0e\uff61]?[\w-]))|"
    r"[.\u3002\uff0e\uff61](?=[^\s)])"
)
_INERT = {
    "://": "[:]//",
    "@": "[at]",
    "<": "\u2039",
    ">": "\u203a",
    "](": "] (",
    "{": "(",
    "}": ")",
}


def defanged(text: str) -> str:
    text = _NUMBER_OR_DOT.sub(lambda found: found[1] or "[.]", plain(text))
    for active, inert in _INERT.items():
        text = text.replace(active, inert)
    return text


def slack_message(alerts: Sequence[dict[str, Any]]) -> dict[str, Any]:
    title, paragraphs = _digest(alerts)
    texts = [html.escape(text, quote=False) for text in paragraphs]
    blocks = [("header", title), *(("section", text) for text in texts)]
    return {
        "text": title,  # for notifications; Slack parses it, so it holds nothing observed
        "blocks": [
            {"type": kind, "text": {"type": "plain_text", "text": text, "emoji": False}}
            for kind, text in blocks
        ],
    }


def teams_message(alerts: Sequence[dict[str, Any]]) -> dict[str, Any]:
    title, paragraphs = _digest(alerts)
    # A TextRun, unlike a TextBlock, is not read as Markdown.
    runs = ({"type": "TextRun", "text": text} for text in paragraphs)
    card = {
        "$schema": "http://adaptivecards.io/schemas/adaptive-card.json",
        "type": "AdaptiveCard",
        "version": "1.2",
        "body": [
            {"type": "TextBlock", "text": title, "weight": "bolder", "wrap": True},
            *({"type": "RichTextBlock", "inlines": [run], "separator": True} for run in runs),
        ],
    }
    kind = "application/vnd.microsoft.card.adaptive"
    return {
        "type": "message",
        "attachments": [{"contentType": kind, "contentUrl": None, "content": card}],
    }


def _digest(alerts: Sequence[dict[str, Any]]) -> tuple[str, list[str]]:
    worst_first = sorted(alerts, key=lambda event: -event["stoutflow"]["score"])
    paragraphs = [_paragraph(event) for event in worst_first[:MOST_SHOWN]]
    if rest := worst_first[MOST_SHOWN:]:
        paragraphs.append(f"Not shown: {_tally(rest)}. A scan of the logs lists them all.")
    return f"stoutflow: {_tally(alerts)}", paragraphs


def _tally(alerts: Sequence[dict[str, Any]]) -> str:
    hosts = {
        (event["stoutflow"].get("host", event["src_ip"]), event["stoutflow"].get("zone"))
        for event in alerts
    }
    high = sum(event["stoutflow"]["severity"] == "high" for event in alerts)
    return (
        f"{format_count(len(alerts), 'alert')} on {format_count(len(hosts), 'host')}, {high:,} high"
    )


def _paragraph(event: dict[str, Any]) -> str:
    ours, signal = event["stoutflow"], event["alert"]["signature"].removeprefix("stoutflow: ")
    where = f" on {ours['host_name']}" if ours["host_name"] else ""
    again = ", again" if ours["revision"] > 1 else ""
    sentences = [f"{ours['severity'].title()}{again}: {signal}{where}. {ours['summary']}"]
    if techniques := ours.get("techniques"):
        sentences.append(f"Techniques: {', '.join(techniques)}.")
    if alerts := ours.get("sensor_alerts"):
        sentences.append(f"Sensor alert: {alerts[0]['signature']}.")
    text = defanged(" ".join(sentences))
    cut = text if len(text) <= _LONGEST else text[: _LONGEST - 1] + "…"
    return f"{cut} (finding {ours['id']})"


_PATIENCE = 10.0  # giving up on a slow server means repeating what it may have taken
_FIRST_PAUSE, _LONGEST_PAUSE, _LONGEST_ASKED = 2.0, 300.0, 3600.0
_REQUEST_GAP = 0.2
_MESSAGE_GAP = 60.0  # Teams takes 150 messages in two hours
_THROTTLED = b"Microsoft Teams endpoint returned HTTP error"  # connectors say so with status 200


class _Webhook(Sink):
    def __init__(self, address: str, name: str) -> None:
        self.name, self._pause = name, _FIRST_PAUSE
        if not _is_usable(address := address.strip()):
            raise InputError(f"the address of {name} is not a whole https:// or http:// URL")
        url = urlsplit(address)
        user, _, place = url.netloc.rpartition("@")
        self._address = url._replace(netloc=place).geturl()
        self._headers = {"Content-Type": "application/json", "User-Agent": "stoutflow"}
        if user:
            self._headers["Authorization"] = f"Basic {b64encode(unquote_to_bytes(user)).decode()}"

    @property
    def alerts_only(self) -> bool:
        return True

    def _post(self, message: dict[str, Any]) -> None:
        failure, asked = self._attempt(json.dumps(message, ensure_ascii=False))
        if failure:
            self.not_before = time.monotonic() + max(self._pause, min(asked, _LONGEST_ASKED))
            self._pause = min(2 * self._pause, _LONGEST_PAUSE)
            raise OSError(failure)  # out here, so that it carries no other error with it
        self._pause = _FIRST_PAUSE

    def _attempt(self, body: str) -> tuple[str | None, float]:
        """Why it failed, in our own words since a server's may quote the address; and the wait."""
        data = body.encode(errors="backslashreplace")
        try:
            post = request.Request(self._address, data, self._headers)
            with _opener().open(post, timeout=_PATIENCE) as answer:
                status, wait = answer.status, answer.headers.get("Retry-After", "")
                if status // 100 == 2 and _THROTTLED in _beginning(answer):
                    status = 429
        except (OSError, HTTPException, ValueError) as error:
            return _cause(error.reason if isinstance(error, URLError) else error), 0
        if status // 100 == 2:
            return None, 0
        redirect = "; redirects are not followed" if status // 100 == 3 else ""
        failure = f"HTTP {status} {responses.get(status, '')}".strip() + redirect
        return failure, float(wait) if wait.isdecimal() else 0


class JsonSink(_Webhook):
    """A program wants every alert, so a flood is slowed and nothing is held back."""

    batch = 100

    def __init__(self, address: str) -> None:
        super().__init__(address, "the webhook")
        self._posted_at = -_REQUEST_GAP

    def append(self, lines: bytes, at: int | None = None) -> Shortfall:
        time.sleep(max(0, self._posted_at + _REQUEST_GAP - time.monotonic()))
        self._post({"events": list(filter(None, map(parsed, lines.splitlines())))})
        self._posted_at = time.monotonic()
        return Shortfall()


class ChatSink(_Webhook):
    """All that waits makes one message, so a retry has no half-sent flood to repeat."""

    takes_all_at_once = True

    def __init__(self, address: str, service: str) -> None:
        super().__init__(address, f"the {service} webhook")
        self._message = {"Slack": slack_message, "Teams": teams_message}[service]

    def append(self, lines: bytes, at: int | None = None) -> Shortfall:
        events = map(parsed, lines.splitlines())
        if alerts := [event for event in events if event.get("event_type") == "alert"]:
            self._post(self._message(alerts))
            self.not_before = time.monotonic() + _MESSAGE_GAP
        return Shortfall(held_back=len(alerts[MOST_SHOWN:]))


def _is_usable(address: str) -> bool:
    try:
        url = urlsplit(address)
        placed = (url.hostname or "").encode("idna") and url.port != 0
    except ValueError:
        return False
    return bool(placed and re.fullmatch(r"https?://[!-~]+", address))


def _opener() -> request.OpenerDirector:
    """With no handler for redirects, and a proxy only for HTTPS, whose path it cannot read."""
    proxies = {scheme: url for scheme, url in request.getproxies().items() if scheme == "https"}
    opener = request.OpenerDirector()
    for handler in (request.ProxyHandler(proxies), request.HTTPHandler(), request.HTTPSHandler()):
        opener.add_handler(handler)
    return opener


def _beginning(answer: Any) -> bytes:
    try:
        return bytes(answer.read(1024))
    except OSError, HTTPException:
        return b""  # the status has said that the message was taken


def _cause(error: object) -> str:
    if isinstance(error, ssl.SSLError):  # its text names the host
        return f"TLS failed ({getattr(error, 'reason', None) or 'no reason given'})"
    if isinstance(error, TimeoutError):
        return "timed out"
    return getattr(error, "strerror", None) or "no valid HTTP answer"
