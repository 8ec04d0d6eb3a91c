"""Every supported encapsulation of an IP packet: name -> (link type, packet -> frame)."""

import struct

from packets import build_ethernet, build_ip, build_udp

TUNNEL_SRC, TUNNEL_DST = "10.9.0.1", "10.9.0.2"
unhex = bytes.fromhex


def get_ether_type(packet):
    return build_ethernet(packet)[12:14]


def build_ppp(packet):
    return (unhex("0021") if packet[0] >> 4 == 4 else unhex("0057")) + packet


def build_pppoe(packet):
    return unhex("11000001") + struct.pack(">H", len(packet) + 2) + build_ppp(packet)


def build_gre(body):
    return build_ethernet(build_ip(TUNNEL_SRC, TUNNEL_DST, 47, body))


def build_udp_tunnel(port, body):
    return build_ethernet(build_udp(TUNNEL_SRC, 40000, TUNNEL_DST, port, body))


def build_nflog(packet):
    family = 2 if packet[0] >> 4 == 4 else 10
    header = struct.pack("<B3xHHB3xHH", family, 5, 10, 0, len(packet) + 4, 9)
    return header + packet + bytes(-len(packet) % 4)


LINKS = {
    "ethernet": (1, lambda p: build_ethernet(p).ljust(60, b"\0")),
    "qinq": (1, lambda p: build_ethernet(unhex("0001 8100 0002") + get_ether_type(p) + p, 0x88A8)),
    "snap": (
        1,
        lambda p: build_ethernet(unhex("aaaa03000000") + get_ether_type(p) + p, len(p) + 8),
    ),
    "mpls": (1, lambda p: build_ethernet(unhex("00010040 00020140") + p, 0x8847)),
    "pseudowire": (
        1,
        lambda p: build_ethernet(unhex("00030140 00000000") + build_ethernet(p), 0x8847),
    ),
    "pppoe": (1, lambda p: build_ethernet(build_pppoe(p), 0x8864)),
    "ppp": (9, lambda p: unhex("ff03") + build_ppp(p)),
    "hdlc": (104, lambda p: unhex("0f00") + get_ether_type(p) + p),
    "raw": (101, lambda p: p),
    "null": (0, lambda p: struct.pack("<I", 2 if p[0] >> 4 == 4 else 30) + p),
    "loop": (108, lambda p: struct.pack(">I", 2 if p[0] >> 4 == 4 else 24) + p),
    "cooked": (113, lambda p: unhex("0000 0001 0006") + bytes(8) + get_ether_type(p) + p),
    "cooked2": (276, lambda p: get_ether_type(p) + unhex("0000 00000001 0001 0006") + bytes(8) + p),
    "ppi": (192, lambda p: unhex("00000800 01000000") + build_ethernet(p)),
    "nflog": (239, build_nflog),
}
TUNNELS = {
    "ip in ip": (
        1,
        lambda p: build_ethernet(build_ip(TUNNEL_SRC, TUNNEL_DST, 4 if p[0] >> 4 == 4 else 41, p)),
    ),
    "gre": (1, lambda p: build_gre(unhex("b000") + get_ether_type(p) + bytes(12) + p)),
    "gre bridge": (1, lambda p: build_gre(unhex("00006558") + build_ethernet(p))),
    "pptp": (
        1,
        lambda p: build_gre(unhex("3081880b") + struct.pack(">H10x", len(p) + 2) + build_ppp(p)),
    ),
    "erspan1": (1, lambda p: build_gre(unhex("000088be") + build_ethernet(p))),
    "erspan2": (
        1,
        lambda p: build_gre(unhex("100088be 00000001 10000001 00000000") + build_ethernet(p)),
    ),
    "erspan3": (
        1,
        lambda p: build_gre(
            unhex("000022eb 20000001 00000000 00000001") + bytes(8) + build_ethernet(p)
        ),
    ),
    "vxlan": (1, lambda p: build_udp_tunnel(4789, unhex("08000000 00000100") + build_ethernet(p))),
    "geneve": (
        1,
        lambda p: build_udp_tunnel(6081, unhex("01006558 00000100 00000000") + build_ethernet(p)),
    ),
}
ENCAPSULATIONS = LINKS | TUNNELS
