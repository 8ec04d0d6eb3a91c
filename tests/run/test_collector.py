"""The collector, with datagrams sent on loopback."""

import os
import signal
import socket
import subprocess
import sys
from ipaddress import ip_network

import pytest
from datagrams import export_flows, generate_flows

from stoutflow.errors import InputError
from stoutflow.flows.ledger import Ledger
from stoutflow.run import collector as collector_module
from stoutflow.run.collector import Collector


def send_datagrams(collector, payloads):
    family = socket.AF_INET6 if ":" in collector.address[0] else socket.AF_INET
    with socket.socket(family, socket.SOCK_DGRAM) as sender:
        for payload in payloads:
            sender.sendto(payload, collector.address)


def test_bare_port_binds_loopback_and_stop_loses_no_records():
    ledger = Ledger()
    with Collector("0") as collector:
        assert collector.address[0] == "127.0.0.1"
        assert collector.take(ledger) is None
        for signal_number in (
            signal.SIGTERM,
            signal.SIGINT,
        ):  # as a service manager does to the group
            collector._process.send_signal(signal_number)
        send_datagrams(collector, export_flows(9, generate_flows(1000)))
    assert collector.take(ledger).height == ledger.used == ledger.sources[0].records == 1000
    assert collector.take(ledger) is None
    assert (ledger.skipped, ledger.warnings) == (0, [])
    Collector(str(collector.address[1])).stop()  # the port is free again


def test_ipv6_listener_receives_records():
    try:
        collector = Collector("[::1]:0", [ip_network("::1")])
    except InputError:
        pytest.skip("needs IPv6 on loopback")
    with collector:
        send_datagrams(collector, export_flows(10, generate_flows(5)))
    assert collector.take(Ledger()).height == 5


@pytest.mark.parametrize(("network", "refused_count"), [("127.0.0.0/8", 0), ("192.0.2.0/24", 2)])
def test_only_allowed_exporters_are_accepted(network, refused_count):
    ledger = Ledger()
    with Collector("127.0.0.1:0", [ip_network(network)]) as collector:
        send_datagrams(collector, export_flows(5, generate_flows(56)))
    collector.take(ledger)
    assert collector.counts()["datagrams_refused"] == ledger.skipped == refused_count
    assert ledger.used == 56 - 28 * refused_count


@pytest.mark.parametrize("listen", ["", "port", "65536", "127.0.0.1", "::1:2055", "127.0.0.1:-1"])
def test_invalid_listen_address_is_rejected(listen):
    with pytest.raises(InputError, match="give HOST:PORT"):
        Collector(listen)


def test_port_in_use_is_rejected():
    with Collector("0") as first, pytest.raises(InputError, match="in use"):
        Collector(str(first.address[1]))


def test_queue_overflow_is_counted(monkeypatch):
    monkeypatch.setattr(collector_module, "MAX_QUEUE_BYTES", 15_000)
    with Collector("0") as collector:
        send_datagrams(collector, export_flows(5, generate_flows(28 * 30)))
    assert collector.take(Ledger()).height == 28 * 10
    assert collector.counts()["datagrams_dropped_by_queue"] == 20


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux reports drops")
def test_kernel_drops_are_counted(monkeypatch):
    monkeypatch.setattr(collector_module, "_SOCKET_BUFFER_SIZES", [20_000])
    with Collector("0") as collector:
        collector._process.send_signal(signal.SIGSTOP)
        os.waitpid(collector._process.pid, os.WUNTRACED)
        send_datagrams(collector, export_flows(5, generate_flows(28 * 100)))
        collector._process.send_signal(signal.SIGCONT)
    received_count = collector.take(Ledger()).height // 28
    assert 0 < collector.counts()["datagrams_dropped_by_kernel"] == 100 - received_count


def test_dead_receiver_is_restarted():
    ledger = Ledger()
    with Collector("0") as collector:
        collector._process.kill()
        collector._process.wait()
        send_datagrams(collector, export_flows(5, generate_flows(56)))
    assert collector.take(ledger).height == 56
    assert "restarted" in ledger.warnings[0]


def test_receiver_exits_when_parent_is_killed():
    script = "from stoutflow.run.collector import *; import os; Collector('0'); os._exit(9)"
    # The receiver shares stderr, so this returns only when it has exited too.
    result = subprocess.run([sys.executable, "-c", script], stderr=subprocess.PIPE, timeout=100)
    assert (result.returncode, result.stderr) == (9, b"")
