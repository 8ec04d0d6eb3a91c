"""The identification of a connection's directions, and of its client, in per-packet loops."""

import numpy as np
from numpy.typing import NDArray

from stoutflow.flows.schema import ACK, SYN
from stoutflow.meter.jit import inlined, int64

# The hashes of the directions that recently opened a connection. A newer one overwrites the slot.
ClientTable = NDArray[np.int64]
_CLIENT_SLOT_COUNT = 1 << 14


def allocate_client_table() -> ClientTable:
    return np.full(_CLIENT_SLOT_COUNT, -1)


@inlined
def hash_direction(packet: np.void, is_reverse: bool) -> int:
    """Return a non-negative hash of the packet's direction of its connection, or of the reverse."""
    src = int64(packet["src_low"]) * 65_537 + packet["src_port"]
    dst = int64(packet["dst_low"]) * 65_537 + packet["dst_port"]
    mixed = dst * 0x9E3779B97F4A7C1 + src if is_reverse else src * 0x9E3779B97F4A7C1 + dst
    return int64(mixed * 0x2545F4914F6CDD1D >> 24 & (1 << 40) - 1)


@inlined
def record_client(packet: np.void, clients: ClientTable) -> None:
    """Record the direction of the client, if `packet` is part of a TCP handshake."""
    if packet["flags"] & SYN:
        direction = hash_direction(packet, packet["flags"] & ACK != 0)
        clients[direction % _CLIENT_SLOT_COUNT] = direction


@inlined
def is_from_client(packet: np.void, clients: ClientTable) -> bool:
    """Without a recorded handshake, the client is the end with the higher port."""
    forward, reverse = hash_direction(packet, False), hash_direction(packet, True)
    if clients[reverse % _CLIENT_SLOT_COUNT] == reverse:
        return False
    is_recorded = clients[forward % _CLIENT_SLOT_COUNT] == forward
    return bool(is_recorded or packet["src_port"] > packet["dst_port"])
