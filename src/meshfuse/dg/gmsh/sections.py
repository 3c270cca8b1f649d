"""The sections of a Gmsh file, and the numbers in them, whether they are text or binary."""

import codecs
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from meshfuse.dg.errors import InputError

# Some adjacent numbers of a record: their type and how many they are. The types have the names
# that Gmsh's manual gives them: "int", "size_t" and "double".
Column = tuple[str, int]

_HEADING = re.compile(rb"\s*\$(\w+)[ \t]*(?:\r\n?|\n|\Z)")
_BLANK = re.compile(rb"\s*\Z")
_SPACE = re.compile(rb"\s")
_BYTES_AT_ONCE = 1 << 22
_TEXT_TYPES = dict.fromkeys(("int", "size_t", "double"), np.dtype(np.float64))
_LARGEST_INTEGER = 2**53 - 1  # text is parsed as doubles, which hold every integer up to this


class DamageError(InputError):
    """The bytes do not follow the format. The message lacks the file's name."""


class Section(NamedTuple):
    name: str  # as the file spells it, without the dollar
    body: memoryview


def sections(data: bytes) -> Iterator[Section]:
    at = len(codecs.BOM_UTF8) * data.startswith(codecs.BOM_UTF8)
    while not _BLANK.match(data, at):
        if not (heading := _HEADING.match(data, at)):
            found = data[at : at + 200].strip().splitlines()[:1] or [b""]
            raise DamageError(f"it has {_shown(found[0])} where a section should begin")
        name = heading[1].decode()
        if not (end := re.compile(rb"\$End%b\b" % heading[1], re.I).search(data, heading.end())):
            raise DamageError(f"its section ${name} does not end")
        yield Section(name, memoryview(data)[heading.end() : end.start()])
        at = end.end()


def _shown(text: bytes) -> str:
    return repr(text[:40].decode(errors="backslashreplace"))


def _parse(section: Section) -> NDArray[np.float64]:
    """The text is split piece by piece, since a list of words takes ten times the text's memory."""
    body, start, parts = section.body, 0, [np.empty(0)]
    while start < len(body):
        space = _SPACE.search(body, start + _BYTES_AT_ONCE)
        stop = space.end() if space else len(body)
        words = bytes(body[start:stop]).split()
        remaining = iter(words)
        try:
            parts.append(np.fromiter(map(float, remaining), np.float64, len(words)))
        except ValueError:
            word = words[-1 - len(list(remaining))]
            raise DamageError(f"${section.name} has {_shown(word)}, which is no number") from None
        start = stop
    return np.concatenate(parts)


class Numbers:
    """A cursor in a section. `types` gives those of a binary section, and is None for text.

    No count is trusted before it has been compared with the bytes that are left.
    """

    def __init__(self, section: Section, types: Mapping[str, np.dtype[Any]] | None) -> None:
        self.name, self.is_text = section.name, types is None
        self._types: Mapping[str, np.dtype[Any]] = types or _TEXT_TYPES
        self._rest = _parse(section).view(np.uint8).data if types is None else section.body

    def _bytes(self, columns: tuple[Column, ...]) -> int:
        if any(width < 0 for _, width in columns):
            raise DamageError(f"${self.name} has a negative count")
        return sum(self._types[kind].itemsize * width for kind, width in columns)

    def _views(self, count: int, columns: tuple[Column, ...]) -> list[NDArray[Any]]:
        size, views = self._bytes(columns), []
        if not 0 <= count * size <= len(self._rest):
            raise DamageError(f"${self.name} is shorter than its counts say")
        for at, (kind, width) in enumerate(columns):
            dtype, offset = self._types[kind], self._bytes(columns[:at]) if count else 0
            strides = size, dtype.itemsize
            views.append(np.ndarray((count, width), dtype, self._rest, offset, strides))
        return views

    def _converted(self, values: NDArray[Any], kind: str) -> NDArray[Any]:
        if kind == "double":
            return values.astype(np.float64)
        is_whole = (np.abs(values) <= _LARGEST_INTEGER) & (values == np.rint(values))
        if not is_whole.all():
            raise DamageError(
                f"${self.name} has {values[~is_whole][0]} where an integer below 2^53 belongs"
            )
        return values.astype(np.int64)

    def peek(self, *columns: Column) -> list[NDArray[Any]]:
        """The next record, without moving on."""
        views = zip(self._views(1, columns), columns, strict=True)
        return [self._converted(view[0], kind) for view, (kind, _) in views]

    def table(self, count: int, *columns: Column) -> list[NDArray[Any]]:
        """The next `count` records, as an array [count, width] for each column."""
        views = zip(self._views(count, columns), columns, strict=True)
        self._rest = self._rest[count * self._bytes(columns) :]
        return [self._converted(view, kind) for view, (kind, _) in views]

    def run(self, limit: int, key: int, *columns: Column) -> list[NDArray[Any]]:
        """A `table` of up to `limit` records: those that agree with the first in column `key`.

        Format 2.2 gives each record its own length, and this reads those of one length at once.
        """
        limit, window = max(min(limit, len(self._rest) // self._bytes(columns)), 1), 16
        while True:
            keys = self._views(min(window, limit), columns)[key]
            if not (is_alike := (keys == keys[0]).all(1)).all():
                return self.table(int(is_alike.argmin()), *columns)
            if window >= limit:
                return self.table(limit, *columns)
            window *= 4

    def take(self, kind: str, count: int) -> NDArray[Any]:
        return self.table(count, (kind, 1))[0][:, 0]

    def count(self, kind: str = "size_t") -> int:
        if (count := int(self.take(kind, 1)[0])) < 0:
            raise DamageError(f"${self.name} has a negative count")
        return count

    def counted(self, kind: str) -> NDArray[Any]:
        """A list that starts with its length."""
        return self.take(kind, self.count())

    def finish(self) -> None:
        if len(self._rest) if self.is_text else not _BLANK.match(self._rest):
            raise DamageError(f"${self.name} is longer than its counts say")
