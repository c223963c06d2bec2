"""A reader of files that are lists in memory. It notes what is opened, and has no index."""

import threading

import numpy as np

import jaxdata as jd
from jaxdata._adapters.base import BuiltinSource
from jaxdata._adapters.stream import EVERY_RECORD, FileStream, Piece
from jaxdata._elements.trees import Spec
from jaxdata._verbs.read import Read


class ListFile(FileStream):
    replay = None

    def __init__(self, number, records, reader):
        self.name, self.number, self.records, self.reader = "a file", number, records, reader

    def identity(self):
        return len(self.records)

    def pieces(self, mark, report, turn=EVERY_RECORD):
        self.reader.opened.append(self.number)
        self.reader.on_open()
        numbers = range(mark or 0, len(self.records))[turn.among(mark or 0)]
        for start in range(0, len(numbers), self.reader.piece):
            some = numbers[start : start + self.reader.piece]
            self.reader.threads.append(threading.active_count())
            self.reader.parsed += [self.records[n] for n in some]
            yield Piece(np.array([self.records[n] for n in some]), some, 8 * len(some))


class ListFiles(BuiltinSource):
    name = "files"

    def __init__(self, lists, piece=3, on_open=lambda: None):
        self.lists, self.piece, self.on_open = lists, piece, on_open
        self.opened, self.parsed, self.threads = [], [], []

    def __len__(self):
        raise AssertionError("The files were indexed.")

    def read(self, indices):
        raise AssertionError("The files were indexed.")

    def spec(self):
        return Spec((), np.dtype(np.int64))

    def by_file(self):
        return [ListFile(number, records, self) for number, records in enumerate(self.lists)]

    @property
    def ds(self):
        return jd.Dataset(Read(self))


def numbered(sizes):
    """Record `i` of file `f` is `1000 * f + i`."""
    return [[1000 * file + i for i in range(size)] for file, size in enumerate(sizes)]


def files(*sizes, **options):
    return ListFiles(numbered(sizes), **options).ds
