"""From a file's bytes to its contents, with the sections that all formats share."""

import re
from typing import Any

import numpy as np

from meshfuse.dg.gmsh.contents import Contents
from meshfuse.dg.gmsh.format2 import Format2
from meshfuse.dg.gmsh.format4 import Format4
from meshfuse.dg.gmsh.sections import DamageError, Section, sections

_FORMAT = re.compile(rb"\s*([\d.]+)\s+([01])\s+([48])[ \t]*(?:\r\n?|\n)(.{4})?", re.S)
_BYTE_ORDERS = {b"\1\0\0\0": "<", b"\0\0\0\1": ">"}  # a binary file starts with the integer one
# A group's dimension, which format 2.0 leaves out, its tag and its name.
_NAME = re.compile(r'(?:([0-3])\s+)?-?(\d{1,18})\s+(?:"(.*)"|([^\s"]+))')


def _format(section: Section, contents: Contents) -> Format2 | Format4:
    if not (header := _FORMAT.match(section.body)):
        raise DamageError("$MeshFormat is not a version, 0 or 1, and a size")
    version, size = header[1].decode(), int(header[3])
    types: dict[str, np.dtype[Any]] | None = None
    if header[2] == b"1":
        if not (order := _BYTE_ORDERS.get(header[4])):
            raise DamageError("$MeshFormat lacks the integer one that gives the order of bytes")
        codes = {"int": "i4", "size_t": f"u{size}", "double": "f8"}
        types = {kind: np.dtype(order + code) for kind, code in codes.items()}
    if version in ("2", "2.0", "2.1", "2.2"):
        return Format2(contents, types)
    if version == "4.1":
        return Format4(contents, types)
    raise DamageError(f"its format is {version}")


def _read_names(section: Section, names: dict[tuple[int, int], str]) -> None:
    lines = [line.strip() for line in bytes(section.body).splitlines() if line.strip()]
    if lines[:1] != [b"%d" % (len(lines) - 1)]:
        raise DamageError("$PhysicalNames does not start with the count of its names")
    for line in (line.decode(errors="backslashreplace") for line in lines[1:]):
        if not (entry := _NAME.fullmatch(line)):
            raise DamageError(f"{line[:80]!r} in $PhysicalNames is not a dimension, tag and name")
        name, tag = entry[3] or entry[4], int(entry[2])
        for dim in [int(entry[1])] if entry[1] else range(4):
            if name and names.setdefault((dim, tag), name) != name:
                raise DamageError(f"group {tag} is named both {names[dim, tag]!r} and {name!r}")


def parse(data: bytes) -> Contents:
    """Sections that say nothing of the mesh are skipped, as the format asks."""
    contents, layout = Contents(), None
    for section in sections(data):
        name = section.name.lower()
        if name == "meshformat":
            layout = layout or _format(section, contents)  # appended results repeat the section
        elif name == "physicalnames":
            _read_names(section, contents.names)
        elif layout and name in layout.readers:
            layout.readers[name](section)
        elif not layout and name in ("nodes", "elements", "entities", "periodic"):
            raise DamageError(f"${section.name} comes before $MeshFormat")
    if layout is None:
        raise DamageError("it lacks $MeshFormat")
    if not any(map(len, contents.tags)):
        raise DamageError("it lacks $Nodes")
    layout.finish()
    return contents
