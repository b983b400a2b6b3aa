"""Reads from a cubin, which is an ELF file, what the driver tells only by failing a call."""

import struct

_SIZED_RECORD = 4  # its header ends with the length of what follows. Any other record is its header alone.
_PARAMETER_RECORDS = (0x17, 0x45)  # cuobjdump's EIATTR_KPARAM_INFO and EIATTR_KPARAM_INFO_V2


def _section(cubin: bytes, name: str) -> bytes:
    table, header_bytes, count, names = struct.unpack_from("<40xQ10x3H", cubin)
    headers = [struct.unpack_from("<I20x2Q", cubin, table + i * header_bytes) for i in range(count)]
    wanted, names_start = f"{name}\0".encode(), headers[names][1]
    return next(
        cubin[start : start + size] for at, start, size in headers if cubin.startswith(wanted, names_start + at)
    )


def parameter_count(cubin: bytes, entry: str) -> int:
    records, at, count = _section(cubin, f".nv.info.{entry}"), 0, 0
    while at < len(records):
        form, attribute, value = struct.unpack_from("<2BH", records, at)
        count += attribute in _PARAMETER_RECORDS
        at += 4 + (value if form == _SIZED_RECORD else 0)
    return count
