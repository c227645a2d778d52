"""The structural hash in a record's `hash` field: 64-bit FNV-1, combined as Go's hashstructure combines it."""

import struct
from collections.abc import Mapping
from functools import lru_cache, reduce
from typing import Any

_OFFSET = 0xCBF29CE484222325
_PRIME = 0x100000001B3
_MASK = (1 << 64) - 1


def struct_hash(type_name: str, fields: Mapping[str, str | int | bytes | dict[str, Any]]) -> str:
    """An int is hashed as 32 bits and bytes as they are."""
    total = _hash(type_name)
    for name, value in fields.items():
        total ^= _field(name, value) if isinstance(value, dict) else _scalar_field(name, value)
    return f"{total:x}"


@lru_cache(maxsize=4096)
def _fnv(data: bytes) -> int:
    value = _OFFSET
    for byte in data:
        value = (value * _PRIME & _MASK) ^ byte
    return value


def _pair(first: int, second: int) -> int:
    return _fnv(struct.pack("<QQ", first, second))


def _field(name: str, value: Any) -> int:
    return _pair(_hash(name), _hash(value))


# Most fields repeat from one record to the next. Typed, since True and 1 hash differently.
_scalar_field = lru_cache(maxsize=512, typed=True)(_field)


def _hash(value: Any) -> int:
    if isinstance(value, str):
        return _fnv(value.encode())
    if isinstance(value, bool):
        return _fnv(bytes([value]))
    if isinstance(value, int):
        return _fnv(struct.pack("<i", value))
    if isinstance(value, bytes):
        return _fnv(value)
    if isinstance(value, list):
        return reduce(lambda running, item: _pair(running, _hash(item)), value, 0)
    if isinstance(value, dict):
        return reduce(lambda running, key: running ^ _field(key, value[key]), value, 0)
    return _fnv(struct.pack("<d", 0.0 if value is None else value))
