"""Builders of DNS, TLS, QUIC and HTTP messages that contain names."""

import struct
from ipaddress import ip_address

from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF, HKDFExpand
from packets import CLIENT, add_ethernet, build_udp

RESOLVER = "192.0.2.53"


def prefix_length(width, body):
    return len(body).to_bytes(width) + body


def encode_name(name):
    parts = name.split(b".") if isinstance(name, bytes) else name
    return b"".join(prefix_length(1, part) for part in parts) + b"\0"


def build_dns_query(name):
    return struct.pack(">6H", 7, 0x100, 1, 0, 0, 0) + encode_name(name) + b"\0\1\0\1"


def build_dns_response(name, *addresses):
    """Answer through a CNAME, with compressed owner names."""
    body = encode_name(name) + b"\0\1\0\1\xc0\x0c" + struct.pack(">HHI", 5, 1, 60)
    alias = (0xC000 + 12 + len(body) + 2).to_bytes(2)
    body += prefix_length(2, b"\5alias\xc0\x0c")
    for address in map(ip_address, addresses):
        kind = 1 if address.version == 4 else 28
        body += alias + struct.pack(">HHI", kind, 1, 60) + prefix_length(2, address.packed)
    return struct.pack(">6H", 7, 0x8180, 1, 1 + len(addresses), 0, 0) + body


def build_dns_exchange(name, *addresses, at=0, client=CLIENT):
    query = build_udp(client, 50053, RESOLVER, 53, build_dns_query(name))
    return add_ethernet(
        [
            (at, query),
            (at, build_udp(RESOLVER, 53, client, 50053, build_dns_response(name, *addresses))),
        ]
    )


def build_handshake(kind, body):
    return b"\x16\3\3" + prefix_length(2, bytes([kind]) + prefix_length(3, body))


def build_client_hello(name, padding=0):
    """A padding extension of `padding` bytes precedes the name, which may be empty."""
    extensions = b"\0\x15" + prefix_length(2, bytes(padding))
    if name:
        extensions += b"\0\0" + prefix_length(2, prefix_length(2, b"\0" + prefix_length(2, name)))
    start = (
        b"\3\3"
        + bytes(32)
        + prefix_length(1, bytes(32))
        + prefix_length(2, b"\x13\1")
        + prefix_length(1, b"\0")
    )
    return build_handshake(1, start + prefix_length(2, extensions))


def build_certificate(name):
    """Build a ServerHello and a partial certificate, for an address and for `name`."""
    names = b"\x30\x81" + prefix_length(1, b"\x87\4\1\2\3\4\x82" + prefix_length(1, name))
    extension = b"\6\3\x55\x1d\x11\1\1\xff\4\x82" + prefix_length(2, names)
    return build_handshake(2, bytes(38)) + build_handshake(11, bytes(90) + extension + bytes(20))


QUIC_SALTS = {
    1: "38762cf7f55934b34d179ae6a4c80cadccbb7f0a",
    0x6B3343CF: "0dede3def700a6db819381be6e269dcbf9bd2ed9",
    0xFF00001D: "afbfec289993d24c9e9786f19c6111e04390a899",
}


def build_crypto_frame(offset, data):
    return b"\6" + (3 << 62 | offset).to_bytes(8) + (0x4000 | len(data)).to_bytes(2) + data


def build_quic_initial(
    frames, number=0, *, version=1, first_id=b"first id", destination_id=None, side=b"client"
):
    """Encrypt `frames` with the keys of `first_id`, the default `destination_id`."""

    def encode_label(text, size):
        return size.to_bytes(2) + prefix_length(1, b"tls13 " + text) + b"\0"

    is_v2, salt = version == 0x6B3343CF, bytes.fromhex(QUIC_SALTS[version])
    secret = HKDF(SHA256(), 32, salt, encode_label(side + b" in", 32)).derive(first_id)
    key, iv, mask_key = (
        HKDFExpand(
            SHA256(), size, encode_label((b"quicv2 " if is_v2 else b"quic ") + purpose, size)
        ).derive(secret)
        for purpose, size in ((b"key", 16), (b"iv", 12), (b"hp", 16))
    )
    frames, first_byte = frames.ljust(1162, b"\0"), 0xD1 if is_v2 else 0xC1
    header = (
        version.to_bytes(4)
        + prefix_length(1, destination_id or first_id)
        + b"\0"
        + prefix_length(1, b"token")
    )
    header += (0x4000 | len(frames) + 18).to_bytes(2)
    nonce = (int.from_bytes(iv) ^ number).to_bytes(12)
    ciphertext = AESGCM(key).encrypt(
        nonce, frames, bytes([first_byte]) + header + number.to_bytes(2)
    )
    mask = Cipher(algorithms.AES(mask_key), modes.ECB()).encryptor().update(ciphertext[2:18])
    masked_number = (number ^ int.from_bytes(mask[1:3])).to_bytes(2)
    return bytes([first_byte ^ mask[0] & 15]) + header + masked_number + ciphertext


def build_http_request(host):
    return b"GET / HTTP/1.1\r\nAccept: */*\r\nhOST: " + host + b"\r\n\r\n"
