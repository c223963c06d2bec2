import io

import jax
import numpy as np
import pytest

import jaxdata as jd

D = jd.Dataset


def of(*items, **options):
    return D.from_generator(lambda: items, **options)


def test_only_a_signature_fixes_a_shape():
    items = [
        {"x": np.zeros((2, 3), np.uint8), "name": "a"},
        {"x": np.zeros((1, 3), np.uint8), "name": "b"},
    ]
    assert repr(of(*items)) == "<Dataset: a stream of {'name': text[], 'x': uint8[?, ?]}>"
    assert [e["x"].shape for e in of(*items)] == [(2, 3), (1, 3)]
    ds = of([1, 2], [3, 4], [5], output_signature=jax.ShapeDtypeStruct((2,), np.float32))
    assert ds.element_spec.shape == (2,)
    assert next(iter(ds)).dtype == np.float32
    with pytest.raises(ValueError, match=r"position 2.*int64\[1\].*float32\[2\]"):
        list(ds)


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ({"b": np.uint8(1)}, "structure"),
        ({"a": np.float32(1)}, "field 'a' is float32"),
        ({"a": np.zeros(2, np.uint8)}, r"field 'a' is uint8\[2\]"),
        ({"a": 300}, "field 'a' is int64"),
        ({"a": "x"}, "field 'a' is text"),
        ({"a": None}, "structure"),
    ],
)
def test_a_change_names_the_position_and_the_field(second, message):
    iterator = iter(of({"a": np.uint8(1)}, second))
    assert next(iterator) == {"a": 1}
    with pytest.raises(ValueError, match=f"position 1 .*{message}"):
        next(iterator)


def test_arguments_are_passed_and_empty_lists_fit_any_field():
    ds = D.from_generator(lambda n: ([[1.5, 2]] * i for i in range(n)), args=[3])
    assert ds.element_spec.dtype == np.float32
    assert [x.shape for x, _ in ds.pad_to(2)] == [(2, 2)] * 3


def test_a_generator_object_gives_the_fix():
    with pytest.raises(TypeError, match="lambda"):
        D.from_generator(i for i in range(3))


@pytest.mark.parametrize(
    "make", [lambda: (i for i in "ab"), lambda: iter("ab"), lambda: io.StringIO("a\nb")]
)
@pytest.mark.parametrize("wrapped", [False, True])
def test_a_used_up_iterator_is_no_empty_second_epoch(make, wrapped):
    items = make()
    ds = D.from_generator(lambda: (item for item in items) if wrapped else items)
    assert len(list(ds)) == 2
    with pytest.raises(ValueError, match="inside the function"):
        list(ds)


def test_an_iterator_that_rewinds_itself_serves_many_epochs():
    class Rewinding:
        def __iter__(self):
            self.left = iter(range(2))
            return self

        def __next__(self):
            return next(self.left)

    items = Rewinding()
    assert [int(x) for x in D.from_generator(lambda: items).repeat(2)] == [0, 1, 0, 1]


def test_a_generator_that_raises_is_not_hidden_by_ignore_errors():
    with pytest.raises(ZeroDivisionError, match="position 2"):
        list(D.from_generator(lambda: (1 / (2 - i) for i in range(4))).ignore_errors())


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: len(of(1)), TypeError, "cache"),
        (lambda: of(1).shuffle(), ValueError, "buffer"),
        (lambda: of(1).split(0.5, 0.5), ValueError, "indexed"),
        (lambda: list(of(1).filter(lambda x: x + 1)), TypeError, "one bool"),
        (lambda: list(of("a").filter(lambda x: x != "")), TypeError, "host=True"),
        (lambda: list(of(1).flat_map(lambda x: [x])), TypeError, "must return a Dataset"),
        (lambda: list(of(1).unbatch()), ValueError, "first axis"),
        (lambda: list(of(([1], [1]), ([1], [1, 2])).unbatch()), ValueError, "position 1"),
        (lambda: of(1).interleave(D.range, 0), ValueError, "cycle_length"),
    ],
)
def test_misuse_is_explained(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_explain_says_what_replays():
    text = of(1, 2).shuffle(2).batch(2).explain()
    assert "replays from its start" in text
    assert "may be short" in text
