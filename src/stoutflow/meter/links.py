"""Link-layer and tunnel headers: from the start of a frame to the next IP header.

Each parser returns the EtherType and offset of the next header. `end` is the end of the captured
bytes.
"""

from stoutflow.meter.jit import inlined, int64, view_memory
from stoutflow.meter.layout import Bytes

IPV4, IPV6, ETHERNET, PPP, MPLS = 0x0800, 0x86DD, 0x6558, 0x880B, 0x8847
# Pseudo-types, outside the range of EtherTypes.
ANY_IP, OTHER, INCOMPLETE, UNSUPPORTED = -1, -2, -3, -4
_PPPOE, _LLC, _MAX_802_3_BYTES = 0x8864, 4, 1500


@inlined
def read_be16(data: Bytes, offset: int) -> int:
    field = view_memory(data, offset, int64(2), data.dtype)
    return int64(field[0]) << 8 | int64(field[1])


@inlined
def read_be32(data: Bytes, offset: int) -> int:
    field = view_memory(data, offset, int64(4), data.dtype)
    return int64(field[0]) << 24 | int64(field[1]) << 16 | int64(field[2]) << 8 | int64(field[3])


@inlined
def read_be64(data: Bytes, offset: int) -> int:
    return read_be32(data, offset) << 32 | read_be32(data, offset + 4)


@inlined
def read_le16(data: Bytes, offset: int) -> int:
    field = view_memory(data, offset, int64(2), data.dtype)
    return int64(field[1]) << 8 | int64(field[0])


@inlined
def _read_type(data: Bytes, offset: int, end: int, field: int, size: int) -> tuple[int, int]:
    """Parse a header of `size` bytes whose EtherType is at the relative offset `field`."""
    return read_be16(data, offset + field) if offset + size <= end else INCOMPLETE, offset + size


@inlined
def parse_link_layer(data: Bytes, offset: int, end: int, link_type: int) -> tuple[int, int]:
    """`link_type` is a number from tcpdump.org's list of link types."""
    if link_type == 192 and offset + 8 <= end:  # PPI, which encapsulates another link type
        link_type, offset = read_le16(data, offset + 4), offset + read_le16(data, offset + 2)
    if link_type == 1:
        return ETHERNET, offset
    if link_type == 101 or link_type == 12 or link_type == 14 or 228 <= link_type <= 229:  # raw
        return ANY_IP, offset
    if link_type == 9 or link_type == 50:
        return PPP, offset
    if link_type == 51:
        return _PPPOE, offset
    if link_type == 219:
        return MPLS, offset
    if link_type == 0 or link_type == 108:  # loopback, whose family numbers vary by system
        return ANY_IP, offset + 4
    if link_type == 113:  # Linux cooked
        return _read_type(data, offset, end, int64(14), int64(16))
    if link_type == 276:  # Linux cooked, version 2
        return _read_type(data, offset, end, int64(0), int64(20))
    if link_type == 104:  # Cisco HDLC
        return _read_type(data, offset, end, int64(2), int64(4))
    if link_type == 117:  # pflog
        return (
            (ANY_IP, offset + (int64(data[offset]) + 3 & ~3)) if offset < end else (INCOMPLETE, 0)
        )
    if link_type == 239:  # NFLOG: a list of attributes, of which type 9 is the packet
        offset += 4
        while offset + 4 <= end and read_le16(data, offset + 2) != 9:
            offset += max(4, read_le16(data, offset) + 3 & ~3)
        return ANY_IP if offset + 4 <= end else OTHER, offset + 4
    return UNSUPPORTED, offset


@inlined
def find_ip_header(data: Bytes, offset: int, end: int, kind: int) -> tuple[int, int]:
    """Skip Ethernet, VLAN, MPLS and PPP headers. The type is IPV4, IPV6, or a negative one."""
    while kind >= ANY_IP:
        if offset + 4 > end:
            return INCOMPLETE, offset
        if kind in (IPV4, IPV6, ANY_IP):
            version = int64(data[offset]) >> 4  # decisive, because some drivers label IPv6 as IPv4
            if version == 4 or version == 6:
                return IPV4 if version == 4 else IPV6, offset
            return OTHER if kind == ANY_IP else kind, offset
        if kind == ETHERNET:
            kind, offset = _read_type(data, offset, end, int64(12), int64(14))
        elif kind == 0x8100 or kind == 0x88A8 or kind == 0x9100 or kind == 0x9200:  # VLAN tags
            kind, offset = read_be16(data, offset + 2), offset + 4
        elif kind == 0x8926:  # VN-Tag
            kind, offset = _read_type(data, offset, end, int64(4), int64(6))
        elif kind == 0x88E7:  # provider backbone bridge
            kind, offset = ETHERNET, offset + 4
        elif kind == MPLS or kind == MPLS + 1:
            is_bottom, offset = data[offset + 2] & 1, offset + 4
            if is_bottom and offset < end:
                # MPLS has no type field. A zero nibble starts a pseudowire's control word.
                kind, offset = (ETHERNET, offset + 4) if data[offset] < 16 else (ANY_IP, offset)
        elif kind == _PPPOE:
            kind, offset = PPP, offset + 6
        elif kind == PPP:
            offset += 2 if read_be16(data, offset) == 0xFF03 else 0
            is_compressed = data[offset] & 1  # the protocol field has one byte
            protocol = int64(data[offset]) if is_compressed else read_be16(data, offset)
            offset += 1 if is_compressed else 2
            kind = ANY_IP if protocol in (0x21, 0x57) else MPLS if protocol == 0x281 else OTHER
        elif _LLC <= kind <= _MAX_802_3_BYTES and offset + 8 <= end:
            is_snap = read_be32(data, offset) == 0xAAAA0300 and read_be16(data, offset + 4) <= 0xF8
            kind, offset = read_be16(data, offset + 6) if is_snap else OTHER, offset + 8
        else:
            kind = OTHER
    return kind, offset


@inlined
def parse_tunnel(data: Bytes, offset: int, end: int, proto: int) -> tuple[int, int]:
    """Parse the transport header at `offset`. The type is OTHER if it is not a tunnel's."""
    if proto == 4 or proto == 41:
        return ANY_IP, offset
    if proto == 137:
        return MPLS, offset
    if proto == 47 and offset + 12 <= end:
        return _parse_gre(data, offset, end)
    if proto == 17 and offset + 16 <= end:
        port, flags, offset = read_be16(data, offset + 2), int64(data[offset + 8]), offset + 8
        if (port == 4789 or port == 8472) and flags & 0x08:  # VXLAN; 8472 is Linux's default
            return ETHERNET, offset + 8
        if port == 4790 and flags & 0x04 and 1 <= data[offset + 3] <= 3:  # VXLAN-GPE
            return ETHERNET if data[offset + 3] == 3 else ANY_IP, offset + 8
        if port == 6081 and flags < 64:  # Geneve version 0, where this byte is the options' length
            return read_be16(data, offset + 2), offset + 8 + 4 * flags
    return OTHER, offset


@inlined
def _parse_gre(data: Bytes, offset: int, end: int) -> tuple[int, int]:
    flags, kind = read_be16(data, offset), read_be16(data, offset + 2)
    if flags & 0x4006:  # source routing, or a version above PPTP's
        return OTHER, offset
    has_sequence = flags >> 12 & 1
    offset += 4 * (1 + (flags >> 15) + (flags >> 13 & 1) + has_sequence + (flags >> 7 & flags & 1))
    if kind == 0x88BE:  # ERSPAN I has no header and, unlike II, no sequence number
        return ETHERNET, offset + 8 * has_sequence
    if kind == 0x22EB and offset + 12 <= end:  # ERSPAN III
        flags = read_be16(data, offset + 10)
        return ANY_IP if flags >> 10 & 31 == 2 else ETHERNET, offset + 12 + 8 * (flags & 1)
    return kind, offset
