"""Reassembly of the ClientHello in a QUIC client's Initial packets (RFC 9000, 9001 and 9369).

The packets are encrypted, but the keys are derived from their own headers.
"""

import hmac
import re
from collections import OrderedDict
from collections.abc import Hashable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from stoutflow.meter.jit import inlined
from stoutflow.meter.layout import Bytes
from stoutflow.meter.links import read_be32

MAX_CONNECTION_COUNT = 1 << 11  # the oldest is evicted; a hello's packets are consecutive
MAX_HELLO_BYTES = 1 << 13
_MAX_PACKET_COUNT = 32  # decrypted per hello
_MAX_COALESCED_COUNT = 4
_MAX_FRAME_COUNT = 256  # per packet, counting ACK ranges; browsers split a hello into dozens

_V1, _V2, _DRAFT_29 = 1, 0x6B3343CF, 0xFF00001D
_SALTS = {
    _V1: bytes.fromhex("38762cf7f55934b34d179ae6a4c80cadccbb7f0a"),
    _V2: bytes.fromhex("0dede3def700a6db819381be6e269dcbf9bd2ed9"),
    _DRAFT_29: bytes.fromhex("afbfec289993d24c9e9786f19c6111e04390a899"),
}
_FORM_AND_TYPE, _INITIAL, _INITIAL_V2 = 0xB0, 0x80, 0x90  # the fixed bit may be greased
_ACK, _ACK_ECN, _CRYPTO, _CLIENT_HELLO = 2, 3, 6, 1
_FRAME_TYPE = re.compile(rb"[^\0\1]")  # skips PADDING and PING
_SAMPLE_BYTES = 16


@inlined
def is_initial(data: Bytes, offset: int, end: int) -> bool:
    if offset + 5 > end or data[offset] < _INITIAL:
        return False
    version, kind = read_be32(data, offset + 1), data[offset] & _FORM_AND_TYPE
    return bool(
        version in (_V1, _V2, _DRAFT_29) and kind == (_INITIAL_V2 if version == _V2 else _INITIAL)
    )


class _ByteReader:
    """Raises IndexError at the end of the data."""

    def __init__(self, data: bytes) -> None:
        self.data, self.offset = data, 0

    def read(self, size: int) -> bytes:
        self.offset += size
        if self.offset > len(self.data):
            raise IndexError
        return self.data[self.offset - size : self.offset]

    def read_varint(self) -> int:
        size = 1 << (self.data[self.offset] >> 6)
        return int.from_bytes(self.read(size)) & (1 << 8 * size - 2) - 1


@dataclass(frozen=True)
class _Packet:
    version: int
    destination: bytes  # the connection ID
    header: bytes  # up to the packet number
    protected: bytes


class _Keys:
    def __init__(self, version: int, destination: bytes) -> None:
        initial_secret = hmac.digest(_SALTS[version], destination, "sha256")
        secret = _expand_label(initial_secret, b"client in", 32)
        prefix = b"quicv2 " if version == _V2 else b"quic "
        self._payload_cipher = AESGCM(_expand_label(secret, prefix + b"key", 16))
        self._iv = int.from_bytes(_expand_label(secret, prefix + b"iv", 12))
        header = algorithms.AES(_expand_label(secret, prefix + b"hp", 16))
        self._header_cipher = Cipher(header, modes.ECB()).encryptor()

    def decrypt(self, packet: _Packet) -> bytes | None:
        """Return the packet's frames, or None if it was encrypted with other keys."""
        mask = self._header_cipher.update(packet.protected[4 : 4 + _SAMPLE_BYTES])
        first_byte = packet.header[0] ^ mask[0] & 0x0F
        size = (first_byte & 3) + 1
        number = int.from_bytes(packet.protected[:size]) ^ int.from_bytes(mask[1 : 1 + size])
        header = bytes([first_byte]) + packet.header[1:] + number.to_bytes(size)
        try:
            nonce = (self._iv ^ number).to_bytes(12)
            return self._payload_cipher.decrypt(nonce, packet.protected[size:], header)
        except InvalidTag:
            return None


def _expand_label(secret: bytes, label: bytes, size: int) -> bytes:
    """Apply TLS 1.3's HKDF-Expand-Label, for at most one block."""
    info = bytes([0, size, 6 + len(label)]) + b"tls13 " + label + b"\0"
    return hmac.digest(secret, info + b"\1", "sha256")[:size]


@dataclass
class _Hello:
    """The reassembly state of one ClientHello."""

    destination: bytes
    keys: _Keys
    packet_budget: int = _MAX_PACKET_COUNT
    data: bytearray = field(default_factory=bytearray)
    received: int = 0  # a bit for each byte of `data` that has arrived

    def add(self, frames: bytes) -> bytearray | None:
        self.packet_budget -= 1
        for offset, chunk in _parse_crypto_frames(frames):
            if offset < MAX_HELLO_BYTES and (chunk := chunk[: MAX_HELLO_BYTES - offset]):
                self.data += bytes(max(offset - len(self.data), 0))
                self.data[offset : offset + len(chunk)] = chunk
                self.received |= (1 << len(chunk)) - 1 << offset
        prefix_size = (~self.received & self.received + 1).bit_length() - 1
        if prefix_size < min(4 + int.from_bytes(self.data[1:4]), MAX_HELLO_BYTES):
            return None
        message, self.data = self.data[:prefix_size], bytearray()
        self.received = self.packet_budget = 0
        return message if message[0] == _CLIENT_HELLO else None


class HelloReassembler:
    def __init__(self) -> None:
        self._hellos: OrderedDict[Hashable, _Hello] = OrderedDict()

    def add(self, connection: Hashable, datagram: bytes) -> bytearray | None:
        """Return the handshake message that `datagram` completes, once only, or else None."""
        for packet in _parse_initials(datagram):
            hello, frames = self._hellos.get(connection), None
            # After the server's reply, packets have its connection ID but the original keys.
            if hello and hello.packet_budget:
                frames = hello.keys.decrypt(packet)
            if frames is None and not (hello and hello.destination == packet.destination):
                hello = _Hello(packet.destination, _Keys(packet.version, packet.destination))
                if (frames := hello.keys.decrypt(packet)) is not None:
                    self._hellos[connection] = hello
                    self._hellos.move_to_end(connection)
                    if len(self._hellos) > MAX_CONNECTION_COUNT:
                        self._hellos.popitem(last=False)
            if hello and frames and (message := hello.add(frames)):
                return message
        return None


def _parse_initials(datagram: bytes) -> Iterator[_Packet]:
    reader = _ByteReader(datagram)
    with suppress(IndexError):
        for _ in range(_MAX_COALESCED_COUNT):
            start, first_byte = reader.offset, reader.read(1)[0]
            version = int.from_bytes(reader.read(4))
            initial = _INITIAL_V2 if version == _V2 else _INITIAL
            if version not in _SALTS or first_byte & _FORM_AND_TYPE != initial:
                return
            destination = reader.read(reader.read(1)[0])
            reader.read(reader.read(1)[0])  # the source connection ID
            reader.read(reader.read_varint())  # a token
            size = reader.read_varint()
            if size < 4 + _SAMPLE_BYTES:
                return
            yield _Packet(version, destination, datagram[start : reader.offset], reader.read(size))


def _parse_crypto_frames(frames: bytes) -> Iterator[tuple[int, bytes]]:
    """Yield the offset and data of each CRYPTO frame, until a truncated or closing frame."""
    reader, frame_budget = _ByteReader(frames), _MAX_FRAME_COUNT
    with suppress(IndexError):
        while frame_budget > 0 and (frame := _FRAME_TYPE.search(frames, reader.offset)):
            reader.offset, kind, frame_budget = frame.end(), frames[frame.start()], frame_budget - 1
            if kind == _CRYPTO:
                yield reader.read_varint(), reader.read(reader.read_varint())
            elif kind in (_ACK, _ACK_ECN):
                _largest, _delay, range_count = [reader.read_varint() for _ in range(3)]
                if (frame_budget := frame_budget - range_count) <= 0:
                    return
                for _ in range(1 + 2 * range_count + 3 * (kind == _ACK_ECN)):
                    reader.read_varint()
            else:
                return
