"""A verb that says no more than it must is treated safely."""

import numpy as np
import pytest
from recipes import numbers, values

import jaxdata as jd
from jaxdata._elements import columns
from jaxdata._verbs.blocks import Block
from jaxdata._verbs.stage import Elementwise, HostWork, Reorder, Sequential, Unary


class Reverse(Reorder):
    def describe(self):
        return "reverse()"

    def signature(self):
        return "reverse"

    def count_elements(self):
        return self.parent.length

    def locate(self, rows):
        return rows.moved(self.parent.length - 1 - rows.positions)


class Add(HostWork, Elementwise):
    amount: int

    def describe(self):
        return f"add({self.amount})"

    def spec(self, specs):
        return specs.of(self.parent)

    def fetch(self, request):
        above = request.ask(self.parent, request.rows)
        return request.finish(lambda rows: rows + self.amount, [above])


class Twice(Sequential, Unary):
    def describe(self):
        return "twice()"

    def signature(self):
        return "twice"

    def spec(self, specs):
        return specs.of(self.parent)

    def blocks(self, context, mark):
        where, given = mark or (None, 0)
        reader = context.reader(self.parent, where)
        while reader.wait():
            rows, count, places = reader.some()
            each = np.arange(given, 2 * count)

            def marks(row, places=places, each=each):
                return places(int(each[row]) // 2), int(each[row]) % 2

            yield Block(columns.take_all(rows, each // 2), len(each), marks)
            given = 0


def verb(kind, ds, *arguments):
    return jd.Dataset(kind(ds._stage, *arguments))


@pytest.mark.parametrize(
    ("ds", "expected"),
    [
        (verb(Reverse, numbers(4)), [3, 2, 1, 0]),
        (verb(Add, numbers(4), 2), [2, 3, 4, 5]),
        (verb(Add, numbers(4).filter(lambda n: n > 0), 2), [3, 4, 5]),
        (verb(Twice, numbers(2)), [0, 0, 1, 1]),
    ],
    ids=["reorder", "host", "host over a stream", "stream"],
)
def test_it_runs_resumes_and_is_explained(ds, expected):
    assert values(ds) == expected
    assert ds._stage.describe() in ds.explain()
    first = ds.iterator()
    for position in range(len(expected)):
        second = ds.as_numpy_iterator()
        second.set_state(first.get_state())
        assert values(second) == expected[position:]
        next(first)


def test_a_state_is_refused_if_more_repetitions_could_change_the_order():
    state = verb(Reverse, numbers(4).shuffle(seed=0).repeat(2)).iterator(start=3).get_state()
    verb(Reverse, numbers(4).shuffle(seed=0).repeat(2)).iterator().set_state(state)
    with pytest.raises(ValueError, match="another recipe"):
        verb(Reverse, numbers(4).shuffle(seed=0).repeat(3)).iterator().set_state(state)


def test_a_split_is_refused_if_it_could_have_copied_examples():
    assert [len(part) for part in verb(Add, numbers(6), 1).cache().split(0.5, 0.5)] == [3, 3]
    assert [len(part) for part in verb(Reverse, numbers(6)).split(0.5, 0.5)] == [3, 3]
    with pytest.raises(ValueError, match="After twice"):
        verb(Twice, numbers(3)).cache().split(0.5, 0.5)


def test_a_cache_is_stale_once_an_argument_differs(tmp_path):
    assert values(verb(Add, numbers(2), 1).cache(tmp_path)) == [1, 2]
    assert values(verb(Add, numbers(2), 5).cache(tmp_path)) == [5, 6]
