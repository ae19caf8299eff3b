"""Leaves the weights out of a serialized model. Protobuf's parsers cannot skip a field, and would copy them all."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

_VARINT, _LENGTH_DELIMITED = 0, 2  # wire types
_GRAPH, _INITIALIZER, _FLOAT_DATA, _RAW_DATA = 7, 5, 4, 9  # field numbers in onnx.proto
_WORTH_OPENING = 1024  # bytes

# By field number: None for a field to drop, or else the same for the message inside it.
_WEIGHTS = {_GRAPH: {_INITIALIZER: {_FLOAT_DATA: None, _RAW_DATA: None}}}


def without_weights(message: memoryview, fields: Mapping[int, Any] = _WEIGHTS) -> bytes:
    """Drops the data of large initializers. From a field that is damaged on, all is left for the parser to judge."""
    kept: list[memoryview | bytes] = []
    copied = position = 0
    while position < len(message):
        tag, after_tag = _read_varint(message, position)
        length, start = _read_varint(message, after_tag)
        number, wire_type = divmod(tag, 8)
        end = start + length if wire_type == _LENGTH_DELIMITED else start
        if not number or wire_type not in (_VARINT, _LENGTH_DELIMITED) or end > len(message):
            break
        if number in fields and end - start >= _WORTH_OPENING:
            inner = b"" if fields[number] is None else without_weights(message[start:end], fields[number])
            kept += [message[copied:after_tag], _varint(len(inner)), inner]
            copied = end
        position = end
    return b"".join([*kept, message[copied:]])


def _read_varint(data: memoryview, start: int) -> tuple[int, int]:
    """Its value and its end, which for a damaged one is beyond the data."""
    value = 0
    for count, byte in enumerate(data[start : start + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, start + count + 1
    return 0, len(data) + 1


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)
