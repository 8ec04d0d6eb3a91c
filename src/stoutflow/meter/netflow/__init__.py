"""NetFlow v5, v9 (RFC 3954) and IPFIX (RFC 7011) datagrams to records."""

from stoutflow.meter.netflow.decoder import Decoder
from stoutflow.meter.netflow.protocol import Datagram

__all__ = ["Datagram", "Decoder"]
