"""Reading a huge integer as the floating-point numbers that its bytes may really be."""

import struct

_SMALLEST, _LARGEST = 1e-6, 1e7


def _ordinary(number: float) -> bool:
    return _SMALLEST <= abs(number) <= _LARGEST


def as_float64(value: int) -> float | None:
    """The float64 with these bits, if it is a number that people would store."""
    if not 2**52 <= abs(value) < 2**63:
        return None
    number: float = struct.unpack("<d", struct.pack("<q", value))[0]
    return number if _ordinary(number) else None


def as_float32s(value: int) -> tuple[float, ...] | None:
    """The float32 (for 32 bits) or the two of them (for 64) with these bits, if ordinary."""
    if not 2**23 <= abs(value) < 2**63:
        return None
    narrow = abs(value) < 2**31
    raw = struct.pack("<i" if narrow else "<q", value)
    numbers: tuple[float, ...] = struct.unpack("<f" if narrow else "<ff", raw)
    return numbers if all(n == 0 or _ordinary(n) for n in numbers) else None
