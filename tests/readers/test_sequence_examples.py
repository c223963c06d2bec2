import numpy as np
import pytest
from reader_files import example, save, source, tfrecords
from tensorflow_datasets.proto import tf_example_pb2

import jaxdata as jd
from jaxdata._elements import columns
from jaxdata._sources import record_files

KINDS = {bytes: "bytes_list", float: "float_list", int: "int64_list"}


def sequence(context, **lists):
    message = tf_example_pb2.SequenceExample()

    def fill(feature, values):
        for value in values:
            getattr(feature, KINDS[type(value)]).value.append(value)

    for name, value in context.items():
        fill(message.context.feature[name], [value])
    for name, steps in lists.items():
        own = message.feature_lists.feature_list[name]
        for step in steps:
            fill(own.feature.add(), step)
    return message.SerializeToString()


def plain(value):
    return [plain(item) for item in value] if isinstance(value, np.ndarray) else value


@pytest.mark.parametrize("seed", range(3))
def test_feature_lists_have_a_leading_axis_of_steps(tmp_path, seed):
    rng = np.random.default_rng(seed)
    rows = [
        {
            "frames": [[rng.bytes(3)] for _ in range(steps)],
            "audio": [[step / 2, 1.0] for step in range(steps)],
            "tags": [rng.integers(9, size=(n + step) % 3).tolist() for step in range(steps)],
        }
        for n, steps in enumerate([0, *rng.integers(4, size=20).tolist(), 3])
    ]
    records = [sequence({"id": n}, **row) for n, row in enumerate(rows)]
    ds = jd.read_tfrecords(save(tmp_path / "a", tfrecords([example(id=0), *records[1:]])))
    shapes = {name: spec.shape for name, spec in ds.element_spec.items()}
    assert shapes == {"id": (), "frames": (None,), "audio": (None, 2), "tags": (None,)}
    for indices in ([0], [21], rng.permutation(22)):
        found = source(ds).read(np.array(indices))
        assert found["id"].tolist() == list(indices)
        for name in ("audio", "tags"):
            assert list(map(plain, columns.rows_of(found[name]))) == [
                rows[i][name] for i in indices
            ]
    assert [[[x] for x in row] for row in jd.as_numpy(ds["frames"])] == [r["frames"] for r in rows]
    assert next(iter(ds["audio"].padded_batch(22))).shape == (22, 3, 2)
    assert plain(ds[21]["tags"]) == rows[21]["tags"]


def test_records_with_no_context(tmp_path):
    path = save(tmp_path / "a", tfrecords([sequence({}, x=[[1], [2]]), b"\x12\0"]))
    assert [row["x"].tolist() for row in jd.read_tfrecords(path)] == [[1, 2], []]


@pytest.mark.parametrize(
    ("odd", "message"),
    [
        (sequence({}, x=[[1, 2]]), "'x' has 2 values, where others have 1"),
        (sequence({}, x=[[1.5]]), "'x' holds floats"),
        (sequence({}, x=[[1]], y=[[1]]), "'y' that others lack"),
        (sequence({"x": 1}), "'x' names both a feature and a feature list"),
    ],
)
def test_a_feature_list_that_is_unlike_the_sample(tmp_path, monkeypatch, odd, message):
    monkeypatch.setattr(record_files, "SURVEY_BYTES", 1)
    usual = [sequence({}, x=[[1]])] * 10
    with pytest.raises(ValueError, match=f"record 10 of .*{message}"):
        list(jd.read_tfrecords(save(tmp_path / "a", tfrecords([*usual, odd, *usual]))))
