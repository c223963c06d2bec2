import jax
import numpy as np
import pytest
from sequence_ways import each_way, values

import jaxdata as jd

D = jd.Dataset


@each_way
def test_a_batch_of_empty_lists_keeps_the_dtype(make):
    ds = make([[], [], [1, 2], [3], []])
    assert ds.element_spec.dtype == np.int32
    batches = list(ds.padded_batch(2, [3], -1))
    assert [x.dtype for x in batches] == [np.int32] * 3
    assert [x.tolist() for x in batches[1:]] == [[[1, 2, -1], [3, -1, -1]], [[-1, -1, -1]]]


def test_padded_batch_takes_shapes_and_values_by_field():
    ds = D.from_tensor_slices({"ids": [[1], [2, 3]], "words": [["a"], ["b", "c"]], "y": [0, 1]})
    assert values(ds.padded_batch(2, {"ids": 3}, {"ids": 9})) == [
        {"ids": [[1, 9, 9], [2, 3, 9]], "words": [["a", ""], ["b", "c"]], "y": [0, 1]}
    ]
    for arguments, message in [
        (({"ids": 1},), r"'ids' has the shape \(2,\)"),
        (({"id": 3},), "names"),
        ((None, {"ids": 0.5}), "does not fit"),
        ((None, {"ids": "x"}), "one number"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            list(ds.padded_batch(2, *arguments))


def test_buckets_compile_once_for_each_shape_and_explain_warns_otherwise(programs):
    lengths = np.random.default_rng(0).integers(1, 16, 200)
    ds = D.from_generator(lambda: map(np.ones, lengths))
    arguments = (len, [5, 9, 17], [8, 4, 2, 1])
    fixed = ds.bucket_by_sequence_length(
        *arguments, pad_to_bucket_boundary=True, drop_remainder=True
    )
    iterator = iter(fixed.map(lambda x: x * 2))
    assert {x.shape for x in iterator} == {(8, 4), (4, 8), (2, 16)}
    assert iterator.stats()["compiles"] == 3
    assert "keeps changing" not in fixed.explain()
    assert "keeps changing" in ds.bucket_by_sequence_length(*arguments).explain()
    assert "keeps changing" in ds.padded_batch(4).explain()
    with pytest.raises(ValueError, match="below the last boundary"):
        list(ds.bucket_by_sequence_length(len, [5], [2, 2], pad_to_bucket_boundary=True))


def test_only_what_varies_is_padded_to_a_boundary():
    frames = [np.ones((n, 20)) for n in (1, 3)]

    def shapes(ds, length):
        batch = next(
            iter(ds.bucket_by_sequence_length(length, [9], [2, 2], pad_to_bucket_boundary=True))
        )
        return [x.shape for x in jax.tree.leaves(batch)]

    assert shapes(D.from_generator(lambda: frames), len) == [(2, 8, 20)]
    assert shapes(D.from_tensor_slices((frames, np.eye(2))), lambda x, _: len(x)) == [
        (2, 8, 20),
        (2, 2),
    ]


@pytest.mark.parametrize("stream", [False, True])
def test_fields_of_one_size_keep_it_after_a_host_map(stream):
    def shapes(make, count):
        ds = D.range(count).filter(lambda i: i >= 0) if stream else D.range(count)
        ds = ds.map(make, host=True).bucket_by_sequence_length(
            lambda x, *_: len(x), [9], [1, 1], pad_to_bucket_boundary=True
        )
        return [[x.shape[1:] for x in batch] for batch in jd.as_numpy(ds)]

    def example(i):
        n = 1 + i % 4
        return np.ones(n), np.ones(n + 1), np.ones(2), np.ones((20, n))

    assert shapes(example, 6) == [[(8,), (8,), (2,), (20, 8)]] * 6
    # Sequences that begin with a run of one length do not pass for fixed.
    assert shapes(lambda i: (np.ones(1 + i // 70),), 72) == [[(8,)]] * 72
    late = shapes(lambda i: (np.ones(1 + i % 2), np.ones(1 + i // 70)), 72)
    assert late[-1] == [(8,), (8,)]


@each_way
def test_pad_to_gives_boxes_one_shape_even_where_there_are_none(make):
    box = [0.0, 0.1, 0.5, 0.4]
    ds = make([[], [box], [box] * 3, []]).map(lambda boxes: {"boxes": boxes}, host=True)
    found = values(ds.pad_to({"boxes": 2}, cut=True))
    assert [np.shape(e["boxes"]) for e in found] == [(2, 4)] * 4
    assert [sum(e["boxes_valid"]) for e in found] == [0, 1, 2, 0]
    assert found[1]["boxes"] == [box, [0] * 4]


def test_pad_to_covers_tfds_objects_and_augment_honours_the_mask():
    boxes = [np.float32([[0, 0, 0.5, 0.25]] * n).reshape(-1, 4) for n in (1, 0, 3)]
    objects = {"bbox": boxes, "label": [[7], [], [1, 2, 3]]}
    ds = D.from_tensor_slices({"image": np.zeros((3, 4, 4, 3), np.uint8), "objects": objects})
    padded = ds.pad_to({"objects": 2}, value=-1, cut=True)
    [batch] = values(padded.map(jd.augment.flip_left_right).batch(3))
    assert batch["objects"]["label"] == [[7, -1], [-1, -1], [1, 2]]
    assert batch["objects"]["bbox_valid"] == [[True, False], [False, False], [True, True]]
    assert batch["objects"]["bbox"][0][0] == [0, 0.75, 0.5, 1]
    with pytest.raises(KeyError, match="objects/box"):
        ds.pad_to({"objects/box": 2})


def test_windows_read_a_memmap_in_place(tmp_path):
    tokens = np.memmap(tmp_path / "tokens", np.uint16, "w+", shape=1 << 28)
    ds = D.from_windows(tokens, 1025, 1024)
    tokens[-1024] = 5
    assert len(ds) == (1 << 18) - 1
    assert ds[-1].tolist() == [0] * 1024 + [5]
    assert next(iter(ds.shuffle(seed=0).batch(4))).shape == (4, 1025)


def test_windows_of_several_series():
    ds = D.from_windows({"x": np.arange(10).reshape(5, 2), "y": np.arange(5)}, 2, 3)
    assert values(ds) == [
        {"x": [[0, 1], [2, 3]], "y": [0, 1]},
        {"x": [[6, 7], [8, 9]], "y": [3, 4]},
    ]
    with pytest.raises(ValueError, match="does not fit"):
        D.from_windows(np.arange(3), 4)


@pytest.mark.parametrize(("shape", "dtype"), [((), "u1"), ((), "i8"), ((3,), "f2"), ((2, 2), "?")])
def test_documents_of_every_length_are_copied_whole_into_rows(shape, dtype):
    rng = np.random.default_rng(0)
    lengths = [1, 63, 64, 65, 127, 128, 129, *rng.integers(1, 300, 40)]
    documents = [rng.integers(0, 2 if dtype == "?" else 200, (n, *shape)) for n in lengths]
    documents = [document.astype(dtype) for document in documents]
    shuffled = jd.Dataset.from_tensor_slices(documents).shuffle(seed=0)
    wanted = np.concatenate(list(shuffled.iterator(0)))
    rows = next(shuffled.pack(100).batch(len(wanted) // 100).iterator(0))["tokens"]
    assert np.array_equal(rows.reshape(-1, *shape), wanted[: len(wanted) // 100 * 100])
