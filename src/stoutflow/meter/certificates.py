"""The names in an X.509 certificate.

A strict parser would reject the invalid certificates that malware generates.
"""

import re
from contextlib import suppress

_ATTRIBUTE_NAMES = {
    bytes([0x55, 4, number]): name
    for number, name in {
        **{3: "CN", 4: "SN", 5: "serialNumber", 6: "C", 7: "L", 8: "ST", 9: "street", 10: "O"},
        **{11: "OU", 12: "title", 13: "description", 15: "businessCategory", 17: "postalCode"},
    }.items()
} | {
    bytes.fromhex("2a864886f70d010901"): "emailAddress",
    bytes.fromhex("0992268993f22c640101"): "UID",
    bytes.fromhex("0992268993f22c640119"): "DC",
    bytes.fromhex("2b0601040182373c020101"): "jurisdictionL",
    bytes.fromhex("2b0601040182373c020102"): "jurisdictionST",
    bytes.fromhex("2b0601040182373c020103"): "jurisdictionC",
}
_ENCODINGS = {0x14: "latin-1", 0x1C: "utf-32-be", 0x1E: "utf-16-be"}  # by tag; otherwise UTF-8
_VERSION_TAG, _DNS_TAG, _ALT_NAMES = 0xA0, 0x82, bytes.fromhex("551d11")
_MAX_ELEMENT_COUNT = 256
_SPECIAL_CHARACTER = re.compile(r'["+,;<>\\]|^[ #]| $')


def parse_certificate_names(der: bytes) -> tuple[str | None, str | None, str | None]:
    """Return the subject and the issuer as in RFC 4514, and the alternative DNS names.

    All are None if `der` is malformed.
    """
    try:
        signed = _split_elements(_split_elements(der)[0][1])[0][1]
        fields = [value for tag, value in _split_elements(signed) if tag != _VERSION_TAG]
        return _format_name(fields[4]), _format_name(fields[2]), _format_dns_names(fields[6:])
    except IndexError, ValueError:
        return None, None, None


def _format_dns_names(optional_fields: list[bytes]) -> str:
    with suppress(IndexError, ValueError):
        for _, extension in _split_elements(_split_elements(optional_fields[-1])[0][1]):
            (_, identifier), *_, (_, value) = _split_elements(extension)
            if identifier == _ALT_NAMES:
                names = _split_elements(_split_elements(value)[0][1])
                return ",".join(name.decode("latin-1") for tag, name in names if tag == _DNS_TAG)
    return ""


def _split_elements(data: bytes) -> list[tuple[int, bytes]]:
    """Return the tag and content of the first DER elements in `data`."""
    elements: list[tuple[int, bytes]] = []
    offset = 0
    while offset < len(data) and len(elements) < _MAX_ELEMENT_COUNT:
        tag, size, offset = data[offset], data[offset + 1], offset + 2
        if size > 0x80:
            width = size - 0x80
            size, offset = int.from_bytes(data[offset : offset + width]), offset + width
        if offset + size > len(data):
            raise ValueError(f"element of {size} bytes exceeds its parent")
        elements.append((tag, data[offset : offset + size]))
        offset += size
    return elements


def _format_name(name: bytes) -> str:
    return ",".join(
        "+".join(_format_attribute(attribute) for _, attribute in _split_elements(attributes))
        for _, attributes in reversed(_split_elements(name))
    )


def _format_attribute(attribute: bytes) -> str:
    (_, identifier), (tag, value) = _split_elements(attribute)
    text = _SPECIAL_CHARACTER.sub(r"\\\g<0>", value.decode(_ENCODINGS.get(tag, "utf-8"), "replace"))
    return f"{_ATTRIBUTE_NAMES.get(identifier) or _format_identifier(identifier)}={text}"


def _format_identifier(identifier: bytes) -> str:
    arcs, arc = [], 0
    for byte in identifier[:_MAX_ELEMENT_COUNT]:
        arc = arc << 7 | byte & 0x7F
        if byte < 0x80:
            arcs.append(arc)
            arc = 0
    root = min(arcs[0] // 40, 2)
    return ".".join(map(str, (root, arcs[0] - 40 * root, *arcs[1:])))
