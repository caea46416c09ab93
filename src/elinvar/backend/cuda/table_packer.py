"""Turns block tables into words, at a cost that hardly grows with their length."""

from array import array
from collections.abc import Sequence
from itertools import compress
from operator import ne

import numpy as np

from elinvar.backend.base import Ids


class TablePacker:
    """Keeps a copy and the bytes of each table of the last step, since comparing is faster than packing."""

    def __init__(self) -> None:
        self._ids: list[int] = []
        self._copies: list[list[int]] = []
        self._packed: list[bytes] = []

    def pack(self, tables: Sequence[list[int]]) -> Ids:
        """The tables, end to end."""
        ids = list(map(id, tables))
        if ids != self._ids:
            self._reorder(ids)
        for index in compress(range(len(tables)), map(ne, tables, self._copies)):
            self._packed[index] = array("i", tables[index]).tobytes()
            self._copies[index] = list(tables[index])
        return np.frombuffer(b"".join(self._packed), np.int32)

    def _reorder(self, ids: list[int]) -> None:
        """Sequences have come or gone. An id is only a hint, since every table is still compared."""
        copies = dict(zip(self._ids, self._copies, strict=True))
        packed = dict(zip(self._ids, self._packed, strict=True))
        self._ids, self._copies, self._packed = (
            ids,
            [copies.get(each, []) for each in ids],
            [packed.get(each, b"") for each in ids],
        )
