"""Small servers on loopback that receive alerts, and alerts to send to them."""

import json
import socketserver
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler
from pathlib import Path

from stoutflow.alerts.outbox import Outbox
from stoutflow.alerts.sinks import sink_for
from stoutflow.state.migration import open_state

RELEASED_ALERTS = (Path(__file__).parent / "released/stored/alerts.json").read_bytes()


def create_alerts(count=1, **fields):
    """Return lines as version 0.1.0 spooled them, with ascending ids and scores."""
    event = json.loads(RELEASED_ALERTS.splitlines()[1])
    changes = ({"id": str(n), "score": 0.8 + n / 1e5} | fields for n in range(count))
    events = (event | {"stoutflow": event["stoutflow"] | change} for change in changes)
    return "".join(json.dumps(event) + "\n" for event in events).encode()


def deliver_alerts(directory, target, *posts):
    """Simulate a run that is killed before its last commit. Return its outbox and its log."""
    log_messages = []
    with open_state(directory) as state:
        outbox = Outbox(state, {"alerts": sink_for(target)}, log_messages.append)
        for lines in posts:
            outbox.post("alerts", lines)
        state.commit()
        outbox.deliver()
    return outbox, log_messages


class _Server(socketserver.TCPServer):
    allow_reuse_address = True

    def shutdown_request(self, request):
        request.close()


@contextmanager
def run_server(handler, port=0, tls=None):
    with _Server(("127.0.0.1", port), handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()
            thread.join()


@contextmanager
def run_syslog_server(*faults, port=0):
    """Each fault, if not None, handles one connection instead of reading it."""
    messages, faults = [], list(faults)

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            if faults and (fault := faults.pop(0)):
                fault(self.request)
            else:
                messages.extend(self.rfile.read().decode().splitlines())

    with run_server(Handler, port) as port:
        yield f"syslog+tcp://127.0.0.1:{port}", messages


@contextmanager
def run_web_server(*responses, tls=None):
    """Send the raw `responses` in order, then 200. Record each request, with its JSON as `body`."""
    requests, responses = [], list(responses)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.size = int(self.headers.get("Content-Length", 0))
            self.body = json.loads(self.rfile.read(self.size) or "null")
            requests.append(self)
            self.wfile.write(
                (responses.pop(0) if responses else "HTTP/1.0 200 OK\r\n\r\nok").encode()
            )

        def do_GET(self):
            self.do_POST()

    with run_server(Handler, tls=tls) as port:
        yield f"http{'s' * bool(tls)}://127.0.0.1:{port}/hook/SECRET?sig=SECRET", requests
