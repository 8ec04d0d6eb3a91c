"""The tables that the stages of a rewrite hand to one another."""

import numpy as np
from numpy.typing import NDArray

from stoutflow.meter.jit import inlined

Numbers = NDArray[np.int64]

# A recorded packet. Offsets count from its first byte, and mean something only for TCP.
FRAME = np.dtype(
    [
        ("time", "i8"),  # nanoseconds
        ("start", "i8"),  # in the capture's bytes
        ("captured", "i4"),
        ("wire", "i4"),
        ("link", "i4"),
        ("ip", "i4"),
        ("tcp", "i4"),
        ("data", "i4"),
        ("size", "i4"),  # of the TCP payload as sent
        ("editable", "?"),  # whether every length and checksum that covers it can be put right
    ]
)

# A TCP segment: a recorded one, or a piece of one. A connection's segments lie together.
SEGMENT = np.dtype(
    [
        ("time", "i8"),
        ("frame", "i4"),
        ("skip", "i4"),  # how much of the frame's payload earlier pieces carry
        ("size", "i4"),
        ("seq", "u4"),
        ("ack", "u4"),
        ("flags", "u1"),
        ("from_client", "?"),
        ("opens", "?"),  # the first of its connection
        ("reuses", "?"),  # and the connection before it had the same addresses and ports
    ]
)

# A packet that the sensor sees. `segment` is COPIED for a frame that is written as it was.
SIGHTING = np.dtype([("time", "i8"), ("frame", "i4"), ("segment", "i4"), ("corrupt", "?")])
COPIED = -1


@inlined
def ahead(seq: int, other: int) -> int:
    """How far one sequence number lies past another, across the wrap at 2**32."""
    return int(((np.int64(seq) - np.int64(other) + 2**31) & 0xFFFFFFFF) - 2**31)
