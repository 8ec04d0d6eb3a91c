"""Receives NetFlow and IPFIX over UDP."""

import re
import socket
import struct
import subprocess
import sys
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, Self

import polars as pl

from stoutflow.errors import InputError
from stoutflow.flows.ledger import Ledger, Source
from stoutflow.flows.networks import Network
from stoutflow.meter.netflow import Datagram, Decoder
from stoutflow.run import receiver

# About 50 seconds of 50,000 flows a second.
MAX_QUEUE_BYTES = 128 << 20
# Tried in order. Linux clamps to net.core.rmem_max; other systems reject an excessive size.
_SOCKET_BUFFER_SIZES = (32 << 20, 4 << 20, 1 << 20)
# Linux's SO_MEMINFO: nine numbers, of which the last counts the datagrams dropped.
_SO_MEMINFO, _MEMINFO = 55, struct.Struct("=32xI")
_ADDRESS = re.compile(r"(?:(?:\[(?P<v6>[^\]]+)\]|(?P<host>[^:\[\]]*)):)?(?P<port>[0-9]{1,5})")

# Count -> the ledger's reason, and whether it means data loss.
_SKIP_REASONS = {
    "datagrams_refused": ("datagram is from an exporter that is not allowed", False),
    "datagrams_dropped_by_queue": ("datagram was dropped because the queue was full", True),
    "datagrams_dropped_by_kernel": ("datagram was dropped by the kernel", True),
}


class Collector:
    """Listens from construction until `stop`. If `allowed` is empty, any exporter is accepted.

    `listen` is HOST:PORT, [IPV6]:PORT, or a port on loopback. Raises InputError if binding fails.
    """

    def __init__(self, listen: str, allowed: Sequence[Network] = ()) -> None:
        self._socket, self._allowed = _bind_socket(listen), allowed
        self.address: tuple[str, int] = self._socket.getsockname()[:2]
        host, port = self.address
        self.name = f"udp://[{host}]:{port}" if ":" in host else f"udp://{host}:{port}"
        self._decoder = Decoder()
        self._pending: deque[bytes] = deque()
        self._counts = Counter(dict.fromkeys((*_SKIP_REASONS, "receiver_restarts"), 0))
        self._reported_counts = self._counts.copy()
        self._is_stopped = False
        self._start_receiver()
        self._fetch_queue(receiver.TAKE)  # the first reply shows that it is ready

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def take(self, ledger: Ledger) -> pl.DataFrame | None:
        """Return the received records in RECORD_SCHEMA, or None. `ledger` counts them as used."""
        if not self._is_stopped:
            self._fetch_queue(receiver.TAKE)
        records = self._decoder.decode(self._drain_datagrams(), ledger)
        if self._is_stopped:
            self._decoder.finish(ledger)
        deltas, self._reported_counts = self._counts - self._reported_counts, self._counts.copy()
        for name, (reason, damaged) in _SKIP_REASONS.items():
            ledger.skip(reason, deltas[name], damaged=damaged)
        if deltas["receiver_restarts"]:
            ledger.warn(f"{self.name}: the receiver died and was restarted; its queue was lost")
        if records.is_empty():
            return None
        if not (source := next((s for s in ledger.sources if s.name == self.name), None)):
            ledger.sources.append(source := Source(self.name, "NetFlow"))
        source.records += records.height
        ledger.used += records.height
        return records

    def stop(self) -> None:
        """Stop listening. One more `take` returns the remaining records."""
        if not self._is_stopped:
            if not self._fetch_queue(receiver.STOP):
                self._fetch_queue(receiver.STOP)
            self._is_stopped = True
            self._kill_receiver()
            self._socket.close()

    def counts(self) -> dict[str, int]:
        """Return the totals as of the last `take`."""
        return {**self._decoder.counts(), **self._counts}

    def snapshot(self) -> dict[str, Any]:
        """Return the exporters' templates as JSON-serializable data."""
        return self._decoder.exporters.snapshot()

    def restore(self, data: Any) -> None:
        """Load a snapshot, before the first `take`. Raises InputError if `data` is corrupt."""
        self._decoder.exporters.restore(data)

    def _start_receiver(self) -> None:
        self._control_socket, child_socket = socket.socketpair()
        with child_socket:
            descriptors = (self._socket.fileno(), child_socket.fileno())
            arguments = map(str, (*descriptors, MAX_QUEUE_BYTES, *self._allowed))
            self._process = subprocess.Popen(
                [sys.executable, "-I", "-S", receiver.__file__, *arguments],
                pass_fds=descriptors,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                start_new_session=True,
            )

    def _kill_receiver(self) -> None:
        self._control_socket.close()
        self._process.kill()
        self._process.wait()

    def _fetch_queue(self, request: bytes) -> bool:
        """Fetch the receiver's queue. If the receiver has died, restart it and return False."""
        try:
            self._control_socket.sendall(request)
            with self._control_socket.makefile("rb") as replies:
                header = replies.read(receiver.REPLY_HEADER.size)
                size, refused, dropped = receiver.REPLY_HEADER.unpack(header)
                if len(entries := replies.read(size)) < size:
                    raise ConnectionError
        except BaseException as error:  # an interrupt also leaves a partial reply
            self._kill_receiver()
            self._start_receiver()
            self._counts["receiver_restarts"] += 1
            if isinstance(error, ConnectionError | struct.error):
                return False
            raise
        self._pending.append(entries)
        self._counts.update(datagrams_refused=refused, datagrams_dropped_by_queue=dropped)
        if sys.platform == "linux":
            with suppress(OSError, struct.error):
                info = self._socket.getsockopt(socket.SOL_SOCKET, _SO_MEMINFO, _MEMINFO.size)
                self._counts["datagrams_dropped_by_kernel"] = _MEMINFO.unpack(info)[0]
        return True

    def _drain_datagrams(self) -> Iterator[Datagram]:
        while self._pending:
            entries, offset = self._pending.popleft(), 0
            while offset < len(entries):
                arrival, port, name_size, size = receiver.ENTRY_HEADER.unpack_from(entries, offset)
                name_start = offset + receiver.ENTRY_HEADER.size
                payload_start = name_start + name_size
                offset = payload_start + size
                exporter = entries[name_start:payload_start].decode()
                yield Datagram(exporter, port, arrival, entries[payload_start:offset])


def _bind_socket(listen: str) -> socket.socket:
    match = _ADDRESS.fullmatch(listen.strip())
    if not match or int(match["port"]) > 0xFFFF:
        raise InputError(f"cannot listen on {listen!r}: give HOST:PORT, [IPV6]:PORT or PORT")
    host, udp_socket = match["v6"] or match["host"] or "127.0.0.1", None
    try:
        # Prefer a name's IPv4 address, which most exporters use.
        family, *_, address = min(socket.getaddrinfo(host, match["port"], type=socket.SOCK_DGRAM))
        udp_socket = socket.socket(family, socket.SOCK_DGRAM)
        for size in _SOCKET_BUFFER_SIZES:
            with suppress(OSError):
                udp_socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, size)
                break
        udp_socket.bind(address)
    except (OSError, UnicodeError) as error:
        if udp_socket:
            udp_socket.close()
        cause = getattr(error, "strerror", None) or "not a host name"
        raise InputError(f"cannot listen on {listen!r}: {cause}") from None
    return udp_socket
