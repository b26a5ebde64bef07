"""Finalizes a graph through QNN's public C API and reads the profile, which ExecuTorch asks for and never reads.

It runs as a script of its own, with the standard library alone: QNN's logger is global, and one that ExecuTorch has set
up would swallow the DDR summary.
"""

import ctypes
import json
import os
import struct
import sys
from collections.abc import Iterator
from ctypes import byref, c_char_p, c_uint32, c_uint64, c_void_p
from pathlib import Path
from typing import Any

# Positions in the function tables of QnnInterface.h and QnnSystemInterface.h.
_HTP = {"backendCreate": 1, "contextCreate": 9, "logCreate": 25, "deviceCreate": 40}
_HTP |= {"graphSetConfig": 17, "graphFinalize": 19, "graphRetrieve": 20}
_HTP |= {"profileCreate": 28, "profileSetConfig": 29, "getEvents": 30, "getSubEvents": 31, "getEventData": 32}
_SYSTEM = {"dlcCreateFromFile": 8, "dlcComposeGraphs": 10}
# dlcComposeGraphs takes QnnInterface_t by value, and a wrong size crashes. By core API version.
INTERFACE_BYTES = {(2, 40): 640}
# From QnnHtpProfile.h.
CYCLES, CYCLES_LOW, CYCLES_HIGH, UNCOSTED = 2006, 2007, 2008, 2017
_INFO, _DETAILED = 3, 2


class _Event(ctypes.Structure):
    _fields_ = [("type", c_uint32), ("unit", c_uint32), ("value", c_uint64), ("name", c_char_p)]


class _Table:
    def __init__(self, library: Path, symbol: str, offset: int, positions: dict[str, int]) -> None:
        providers = ctypes.POINTER(c_void_p)()
        getattr(ctypes.CDLL(str(library)), symbol)(byref(providers), byref(c_uint32()))
        self.address, self._offset, self._positions = providers[0], offset, positions

    def __call__(self, name: str, *args: Any) -> None:
        by_value = c_uint32 | c_uint64 | c_char_p | ctypes.Structure
        types = [type(argument) if isinstance(argument, by_value) else c_void_p for argument in args]
        function = c_void_p.from_address(self.address + self._offset + 8 * self._positions[name]).value
        if status := ctypes.CFUNCTYPE(c_uint64, *types)(function or 0)(*args):
            sys.exit(f"QNN's {name} returned error {status & 0xFFFF}")


class _Memory:
    """C structures that stay alive as long as this does."""

    def __init__(self) -> None:
        self._buffers: list[Any] = []

    def pack(self, layout: str, *values: float) -> int:
        self._buffers.append(ctypes.create_string_buffer(struct.pack(layout, *values), 128))
        return ctypes.addressof(self._buffers[-1])

    def array(self, *pointers: int) -> c_void_p:
        return c_void_p(self.pack(f"{len(pointers) + 1}Q", *pointers, 0))

    def custom(self, layout: str, *values: float) -> int:
        return self.pack("I4xQ", 0, self.pack("I4x" + layout, *values))


def _htp(libraries: Path) -> _Table:
    return _Table(libraries / "libQnnHtp.so", "QnnInterface_getProviders", 40, _HTP)


def api_version(libraries: Path) -> tuple[int, int]:
    """Returns the major and minor version of QNN's C API."""
    return struct.unpack("2I", ctypes.string_at(_htp(libraries).address + 16, 8))


def finalize(libraries: Path, dlc: Path, soc_id: int, vtcm_mb: int, fp16: bool) -> list[tuple[int, int, str]]:
    """Compiles a graph with ExecuTorch's own options, and returns the profile's events as (type, value, name)."""
    htp = _htp(libraries)
    system = _Table(libraries / "libQnnSystem.so", "QnnSystemInterface_getProviders", 32, _SYSTEM)
    size = INTERFACE_BYTES[api_version(libraries)]

    class Interface(ctypes.Structure):
        _fields_ = [("words", c_uint64 * (size // 8))]

    memory = _Memory()
    log, backend, device, context, profile, container, graph, infos = (c_void_p() for _ in range(8))
    htp("logCreate", None, c_uint32(_INFO), byref(log))  # prints the DDR summary
    htp("backendCreate", log, None, byref(backend))
    htp("deviceCreate", log, memory.array(memory.custom("I", 0, soc_id)), byref(device))
    htp("contextCreate", backend, device, None, byref(context))
    htp("profileCreate", backend, c_uint32(_DETAILED), byref(profile))
    htp("profileSetConfig", profile, memory.array(memory.pack("I4xB", 2, 1)))  # optrace
    system("dlcCreateFromFile", None, c_char_p(bytes(dlc)), byref(container))
    interface = Interface.from_address(htp.address)
    graphs = byref(infos), byref(c_uint32())
    system("dlcComposeGraphs", container, None, c_uint32(0), backend, context, interface, c_uint32(1), *graphs)
    name = c_char_p.from_address((infos.value or 0) + 8)  # the first field of QnnSystemContext_GraphInfo_t
    htp("graphRetrieve", context, name, byref(graph))
    level, vtcm, precision = memory.custom("If", 1, 3, 3.0), memory.custom("I", 3, vtcm_mb), memory.custom("I", 2, 1)
    htp("graphSetConfig", graph, memory.array(level, vtcm, *[precision] * fp16))
    htp("graphFinalize", graph, profile, None)

    def walk(getter: str, handle: Any) -> Iterator[tuple[int, int, str]]:
        ids, count = ctypes.POINTER(c_uint64)(), c_uint32()
        htp(getter, handle, byref(ids), byref(count))
        for identifier in map(c_uint64, ids[: count.value]):
            htp("getEventData", identifier, byref(event := _Event()))
            yield event.type, event.value, (event.name or b"").decode(errors="replace")
            yield from walk("getSubEvents", identifier)

    return list(walk("getEvents", profile))


if __name__ == "__main__":
    folder, soc, vtcm, is_fp16 = json.loads(sys.argv[1])
    Path("events.json").write_text(json.dumps(finalize(Path(folder), Path("graph.dlc"), soc, vtcm, is_fp16)))
    ctypes.CDLL(None).fflush(None)
    os._exit(0)  # QNN's destructors are not safe with live handles
