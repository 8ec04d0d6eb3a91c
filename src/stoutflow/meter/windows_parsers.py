"""Parsers of the headers of Kerberos (RFC 4120), NTLM, SMB 1 and 2, and DCE-RPC messages.

A message may be truncated or malformed. Its events up to the first missing field are kept.
"""

import struct
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import suppress
from struct import unpack_from
from typing import NamedTuple
from uuid import UUID

from stoutflow.flows.rpc import INTERFACE_NAMES, OPERATION_NAMES
from stoutflow.meter.windows_names import KERBEROS_CIPHERS, KERBEROS_ERRORS, NT_STATUSES

KERBEROS, SMB1, SMB2, RPC = range(1, 5)
_MAX_ENTRY_COUNT = 1 << 14  # of each table
_MAX_TEXT_LENGTH = 256
_MAX_CHAIN_LENGTH = 16  # commands in an SMB message, or contexts in a bind
_MAX_DER_ELEMENT_COUNT = 16
_STATUS_PENDING, _STATUS_MORE_PROCESSING = 0x103, 0xC0000016
_FSCTL_PIPE_TRANSCEIVE = 0x11C017
# With these errors a KDC asks for another request, so they are not the result of a login.
_KERBEROS_RETRIES = ("KDC_ERR_PREAUTH_REQUIRED", "KRB_ERR_RESPONSE_TOO_BIG")
_NTLM_AUTHENTICATE = b"NTLMSSP\0\3\0\0\0"

# The IP protocol, and then each endpoint's two address words and port. A connection's first
# endpoint is its client, and a direction's is the sender.
type Endpoints = tuple[int, ...]
type _Key = tuple[Endpoints, object]


class BoundedDict[Key, Value](OrderedDict[Key, Value]):
    """Evicts the least recently assigned item when it exceeds `capacity`."""

    def __init__(self, capacity: int = _MAX_ENTRY_COUNT) -> None:
        super().__init__()
        self._capacity = capacity

    def __setitem__(self, key: Key, value: Value) -> None:
        super().__setitem__(key, value)
        self.move_to_end(key)
        if len(self) > self._capacity:
            self.popitem(last=False)


class _Event(NamedTuple):
    kind: str
    operation: str | None = None
    resource: str | None = None
    status: str | None = None
    succeeded: bool | None = None
    user: str | None = None
    workstation: str | None = None
    cipher: str | None = None


class MessageParser:
    """Appends to `events` tuples of the time, the connection and the fields of `_Event`."""

    def __init__(self) -> None:
        self.events: list[tuple[object, ...]] = []
        self._time = 0
        self._logins = BoundedDict[Endpoints, tuple[int, _Event]]()  # that await their result
        self._requested_paths = BoundedDict[_Key, str]()  # by message id
        self._shares = BoundedDict[_Key, str]()  # by tree id
        self._unwritten_files = BoundedDict[_Key, str]()  # by file id
        self._interfaces = BoundedDict[_Key, str]()  # UUIDs, by file id and context id

    def parse_message(self, protocol: int, data: bytes, direction: Endpoints, time: int) -> None:
        self._time = time
        with suppress(struct.error, IndexError):
            if protocol == KERBEROS:
                self._parse_kerberos(data, direction)
            elif protocol == SMB1:
                self._parse_smb1(data, direction)
            elif protocol == SMB2:
                self._parse_smb2(data, direction)
            elif protocol == RPC:
                self._parse_rpc(data, direction, None)

    def emit_unanswered_logins(self) -> None:
        self.events += [(time, *key, *event) for key, (time, event) in self._logins.items()]
        self._logins.clear()

    def _emit(self, connection: Endpoints, event: _Event) -> None:
        self.events.append((self._time, *connection, *event))

    def _pop_login(self, connection: Endpoints, default: _Event) -> _Event:
        return self._logins.pop(connection, (0, default))[1]

    def _parse_kerberos(self, data: bytes, direction: Endpoints) -> None:
        tag, fields = data[0], _read_der_fields(_unwrap_der(data))
        operation = "AS" if tag <= 0x6B else "TGS"
        if tag in (0x6A, 0x6C):  # KDC-REQ
            body = _read_der_fields(fields.get(4, b""))
            service, user = _read_principal(body.get(3)), _read_principal(body.get(1))
            self._logins[direction] = self._time, _Event("kerberos", operation, service, user=user)
            return
        connection = _reverse(direction)
        request = self._pop_login(connection, _Event("kerberos"))
        if tag != 0x7E:  # KDC-REP
            ticket = _read_der_fields(_unwrap_der(fields.get(5, b"")))
            cipher = _read_name(_read_der_fields(ticket.get(3, b"")).get(0), KERBEROS_CIPHERS)
            service, user = _read_principal(ticket.get(2)), _read_principal(fields.get(4))
            event = _Event("kerberos", operation, service, None, True, user, None, cipher)
        else:
            status = _read_name(fields.get(6), KERBEROS_ERRORS)
            event = request._replace(
                resource=request.resource or _read_principal(fields.get(10)),
                status=status,
                succeeded=None if status in _KERBEROS_RETRIES else False,
            )
        self._emit(connection, event)

    def _parse_smb2(self, data: bytes, direction: Endpoints) -> None:
        for _ in range(_MAX_CHAIN_LENGTH):
            status, command, flags, next_offset, message_id, tree_id = unpack_from(
                "<IH2xIIQ4xI", data, 8
            )
            if not flags & 1:
                self._parse_smb2_request(data, direction, command, message_id, tree_id)
            elif status != _STATUS_PENDING:
                connection = _reverse(direction)
                if command == 1:
                    self._finish_session_setup(connection, status)
                elif command == 3:
                    self._assign_path(self._shares, connection, message_id, tree_id, status)
                elif command == 5:
                    file_id = data[128:144]
                    self._assign_path(
                        self._unwritten_files, connection, message_id, file_id, status
                    )
            if not next_offset:
                break
            data = data[next_offset:]

    def _parse_smb2_request(
        self, data: bytes, connection: Endpoints, command: int, message_id: int, tree_id: int
    ) -> None:
        if command == 1:
            self._start_session_setup(connection, _parse_ntlm(data))
        elif command in (3, 5):
            offset, length = unpack_from("<HH", data, 68 if command == 3 else 108)
            path = _decode_text(data[offset : offset + length], True)
            self._request_path(connection, message_id, path, None if command == 3 else tree_id)
        elif command == 9:
            (offset,) = unpack_from("<H", data, 66)
            self._parse_write(data[offset:], connection, data[80:96])
        elif command == 11:
            control_code, file_id, offset = unpack_from("<I16sI", data, 68)
            if control_code == _FSCTL_PIPE_TRANSCEIVE:
                self._parse_rpc(data[offset:], connection, file_id)

    def _parse_smb1(self, data: bytes, direction: Endpoints) -> None:
        command, status, flags, flags2, tree_id, message_id = unpack_from("<BIBH12xH4xH", data, 4)
        is_unicode, start = bool(flags2 & 0x8000), 32
        connection = _reverse(direction) if flags & 0x80 else direction
        for _ in range(_MAX_CHAIN_LENGTH):
            words = data[start + 1 : start + 1 + 2 * data[start]]
            body = start + 3 + len(words)
            if flags & 0x80:
                if command == 0x73:
                    self._finish_session_setup(connection, status)
                elif command == 0x75:
                    self._assign_path(self._shares, connection, message_id, tree_id, status)
                elif command in (0xA2, 0x2D):
                    file_id = words[5:7] if command == 0xA2 else words[4:6]
                    self._assign_path(
                        self._unwritten_files, connection, message_id, file_id, status
                    )
            elif command == 0x73 and len(words) == 26:  # without extended security
                user = _read_string(data, body + sum(unpack_from("<HH", words, 14)), is_unicode)
                self._start_session_setup(connection, _Event("smb", "session_setup", user=user))
            elif command == 0x73:
                self._start_session_setup(connection, _parse_ntlm(data))
            elif command == 0x75:
                path = _read_string(data, body + unpack_from("<H", words, 6)[0], is_unicode)
                self._request_path(connection, message_id, path, None)
            elif command in (0xA2, 0x2D):
                path = _read_string(data, body, is_unicode)
                self._request_path(connection, message_id, path, tree_id)
            elif command == 0x2F:
                self._parse_write(data[unpack_from("<H", words, 22)[0] :], connection, words[4:6])
            elif command == 0x25 and words[28:30] == b"\x26\0":  # TRANS_TRANSACT_NMPIPE
                self._parse_rpc(data[unpack_from("<H", words, 24)[0] :], connection, words[30:32])
            next_command, next_start = unpack_from("<BxH", words)
            if command not in (0x73, 0x75, 0xA2, 0x2D, 0x2F) or next_start <= start:
                break
            command, start = next_command, next_start

    def _start_session_setup(self, connection: Endpoints, login: _Event | None) -> None:
        if login:
            self._logins[connection] = self._time, login

    def _finish_session_setup(self, connection: Endpoints, status: int) -> None:
        if status != _STATUS_MORE_PROCESSING:
            login = self._pop_login(connection, _Event("smb", "session_setup"))
            name = f"STATUS_{NT_STATUSES[status]}" if status in NT_STATUSES else f"0x{status:08x}"
            self._emit(connection, login._replace(status=name, succeeded=not status))

    def _request_path(
        self, connection: Endpoints, message_id: int, path: str, tree_id: int | None
    ) -> None:
        """Emit a tree connect if `tree_id` is None, and otherwise a create, with its share."""
        share = self._shares.get((connection, tree_id))
        if share and not share.upper().endswith("\\IPC$"):
            path = (share + "\\" + path.lstrip("\\"))[:_MAX_TEXT_LENGTH]
        self._requested_paths[connection, message_id] = path
        self._emit(connection, _Event("smb", "tree_connect" if tree_id is None else "create", path))

    def _assign_path(
        self, table: BoundedDict[_Key, str], connection: Endpoints, message_id: int,
        handle: object, status: int,
    ) -> None:  # fmt: skip
        """Store the path of request `message_id` under the `handle` that its response gives."""
        if (path := self._requested_paths.pop((connection, message_id), None)) and not status:
            table[connection, handle] = path

    def _parse_write(self, data: bytes, connection: Endpoints, file_id: bytes) -> None:
        path = self._unwritten_files.pop((connection, file_id), None)
        if data.startswith(b"\5\0"):
            self._parse_rpc(data, connection, file_id)
        elif path:
            self._emit(connection, _Event("smb", "write", path))

    def _parse_rpc(self, data: bytes, connection: Endpoints, file_id: bytes | None) -> None:
        version, pdu_type, flags, representation = unpack_from("BxBBB", data)
        order = "<" if representation & 0x10 else ">"
        if version != 5:
            return
        if pdu_type == 0 and flags & 1:  # the first fragment of a request
            context_id, number = unpack_from(order + "HH", data, 20)
            if uuid := self._interfaces.get((connection, (file_id, context_id))):
                interface = INTERFACE_NAMES.get(uuid, uuid)
                operation = OPERATION_NAMES.get(interface, {}).get(number, str(number))
                self._emit(connection, _Event("rpc", operation, interface))
        if pdu_type in (11, 14):  # bind, alter_context
            offset = 28
            for _ in range(min(data[24], _MAX_CHAIN_LENGTH)):
                context_id, syntax_count, raw = unpack_from(order + "HBx16s", data, offset)
                uuid = str(UUID(bytes_le=raw) if order == "<" else UUID(bytes=raw))
                self._interfaces[connection, (file_id, context_id)] = uuid
                offset += 24 + 20 * syntax_count
        if pdu_type in (14, 16) and (login := _parse_ntlm(data)):  # no response gives its result
            self._emit(connection, login)


def _reverse(direction: Endpoints) -> Endpoints:
    return direction[0], *direction[4:], *direction[1:4]


def _decode_text(data: bytes, is_unicode: bool) -> str:
    text = data[: 2 * _MAX_TEXT_LENGTH].decode("utf-16-le" if is_unicode else "utf-8", "replace")
    return text.partition("\0")[0][:_MAX_TEXT_LENGTH]


def _read_string(data: bytes, offset: int, is_unicode: bool) -> str:
    """Read a null-terminated string of SMB 1, which aligns Unicode to 2 bytes."""
    return _decode_text(data[offset + (offset & is_unicode) :], is_unicode)


def _parse_ntlm(data: bytes) -> _Event | None:
    """Parse the AUTHENTICATE message in `data`, whether or not SPNEGO wraps it."""
    if (start := data.find(_NTLM_AUTHENTICATE)) < 0:
        return None
    *fields, flags = unpack_from("<H2xIH2xI8xI", data, start + 36)
    user, workstation = (
        _decode_text(data[start + offset : start + offset + length], bool(flags & 1))
        for length, offset in (fields[:2], fields[2:])
    )
    return _Event("ntlm", user=user, workstation=workstation)


def _read_der_elements(data: bytes) -> Iterator[tuple[int, bytes]]:
    """Yield each element's tag number and content. The last content may be truncated."""
    offset = 0
    for _ in range(_MAX_DER_ELEMENT_COUNT):
        if offset + 2 > len(data):
            return
        tag, length, offset = data[offset], data[offset + 1], offset + 2
        if length & 0x80:
            size = length & 0x7F
            length, offset = int.from_bytes(data[offset : offset + size]), offset + size
        yield tag & 0x1F, data[offset : offset + length]
        offset += length


def _unwrap_der(data: bytes) -> bytes:
    return next(_read_der_elements(data), (0, b""))[1]


def _read_der_fields(sequence: bytes) -> dict[int, bytes]:
    return dict(_read_der_elements(_unwrap_der(sequence)))


def _read_principal(principal: bytes | None) -> str | None:
    parts = _read_der_elements(_unwrap_der(_read_der_fields(principal or b"").get(1, b"")))
    return _decode_text(b"/".join(part for _, part in parts), False) or None


def _read_name(integer: bytes | None, names: dict[int, str]) -> str | None:
    """Return the entry of `names` for a DER integer, or else its digits."""
    if not integer:
        return None
    number = int.from_bytes(_unwrap_der(integer)[:4], signed=True)
    return names.get(number, str(number))
