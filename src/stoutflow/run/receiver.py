"""The subprocess that drains a collector's socket while the parent is busy.

A thread would receive only one datagram each time it acquired the GIL. This file is run by path
and imports only the standard library, so it starts quickly and uses little memory.
"""

import ipaddress
import selectors
import signal
import socket
import struct
import sys
import time
from contextlib import suppress
from functools import lru_cache

TAKE, STOP = b"t", b"s"
# The size of the entries that follow, and the datagrams refused and dropped since the last reply.
REPLY_HEADER = struct.Struct("=QQQ")
# Arrival time, port, and the lengths of the address's text and the payload, which follow.
ENTRY_HEADER = struct.Struct("=dHBH")
_MAX_DATAGRAM_BYTES = 0xFFFF
_BATCH_SIZE = 256  # datagrams between two polls of the parent
_FINAL_BATCH_SIZE = 1 << 17  # exceeds a socket buffer, but ends under a flood


class Receiver:
    def __init__(self, udp_socket: socket.socket, max_queue_bytes: int, allowed: list[str]) -> None:
        self._socket, self._max_queue_bytes = udp_socket, max_queue_bytes
        self._allowed = [ipaddress.ip_network(text) for text in allowed]
        self._get_exporter = lru_cache(4096)(self._encode_if_allowed)
        self._queue = bytearray(REPLY_HEADER.size)
        self._refused_count = self._dropped_count = 0

    def serve(self, parent: socket.socket) -> None:
        """Receive datagrams and answer requests until `parent` closes."""
        selector, unsent = selectors.DefaultSelector(), memoryview(b"")
        for connection in (self._socket, parent):
            connection.setblocking(False)
            selector.register(connection, selectors.EVENT_READ)
        while True:
            selector.select()
            self._receive_datagrams(_BATCH_SIZE)
            with suppress(BlockingIOError):
                if not unsent:
                    if not (request := parent.recv(1)):
                        return
                    self._receive_datagrams(_FINAL_BATCH_SIZE if request == STOP else _BATCH_SIZE)
                    unsent = self._build_reply()
                    selector.modify(parent, selectors.EVENT_WRITE)
                unsent = unsent[parent.send(unsent) :]
                if not unsent:
                    unsent = memoryview(b"")  # releases the old queue
                    selector.modify(parent, selectors.EVENT_READ)

    def _receive_datagrams(self, max_count: int) -> None:
        with suppress(BlockingIOError):
            for _ in range(max_count):
                payload, sender = self._socket.recvfrom(_MAX_DATAGRAM_BYTES)
                if not (exporter := self._get_exporter(sender[0])):
                    self._refused_count += 1
                elif len(self._queue) + len(payload) > self._max_queue_bytes:
                    self._dropped_count += 1
                else:
                    header = ENTRY_HEADER.pack(time.time(), sender[1], len(exporter), len(payload))
                    self._queue += header + exporter + payload

    def _build_reply(self) -> memoryview:
        queue, self._queue = self._queue, bytearray(REPLY_HEADER.size)
        REPLY_HEADER.pack_into(
            queue, 0, len(queue) - REPLY_HEADER.size, self._refused_count, self._dropped_count
        )
        self._refused_count = self._dropped_count = 0
        return memoryview(queue)

    def _encode_if_allowed(self, host: str) -> bytes:
        address = ipaddress.ip_address(host.partition("%")[0])
        address = getattr(address, "ipv4_mapped", None) or address
        is_allowed = not self._allowed or any(address in network for network in self._allowed)
        return str(address).encode() if is_allowed else b""


if __name__ == "__main__":
    # A service manager signals the whole group, and the parent must still fetch the queue.
    for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(signal_number, signal.SIG_IGN)
    udp_fd, parent_fd, max_queue_bytes = map(int, sys.argv[1:4])
    receiver = Receiver(socket.socket(fileno=udp_fd), max_queue_bytes, sys.argv[4:])
    with suppress(ConnectionError):
        receiver.serve(socket.socket(fileno=parent_fd))
