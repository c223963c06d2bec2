"""`pack`, end to end and with documents kept whole. Its orders are a promise."""

import json
import zlib

import hypothesis
import jax
import numpy as np
import pytest
from hypothesis import strategies as st
from sequence_ways import WAYS, each_way, values

import jaxdata as jd
from jaxdata._verbs.pack import stored, stream

D = jd.Dataset


def packed(documents, size):
    tokens = [(token, number) for number, document in enumerate(documents) for token in document]
    rows = []
    for start in range(0, len(tokens), size):
        row, owners = zip(*tokens[start : start + size], strict=True)
        fields = {
            "tokens": row,
            "segment_ids": [sorted(set(owners)).index(owner) + 1 for owner in owners],
            "positions": [i - owners.index(owner) for i, owner in enumerate(owners)],
        }
        rows.append({name: [*field, *[0] * (size - len(row))] for name, field in fields.items()})
    return rows


@each_way
@hypothesis.settings(derandomize=True, deadline=None, max_examples=25, database=None)
@hypothesis.given(
    st.lists(st.lists(st.integers(0, 99), max_size=12), min_size=1, max_size=8), st.integers(1, 9)
)
def test_pack_loses_no_token(make, documents, size):
    assert values(make(documents).pack(size)) == packed(documents, size)


def test_pack_stays_indexed_over_a_cache_and_follows_the_shuffle(tmp_path):
    documents = [[i] * (i % 7) for i in range(40)]
    for path in (None, tmp_path):
        ds = WAYS["generated"](documents).cache(path).shuffle(seed=0).repeat(3)
        expected = packed([x.tolist() for x in ds.iterator(0)], 8)
        assert len(ds.pack(8)) == len(expected)
        assert [jax.tree.map(lambda x: x.tolist(), e) for e in ds.pack(8).iterator(0)] == expected
    assert ds.repeat().pack(8)[10**12]["segment_ids"].min() == 1


@pytest.mark.parametrize("first", [lambda ds: ds, lambda ds: ds.repeat(2)])
def test_pack_keeps_every_copy_of_repeat_each(first):
    ds = first(D.from_tensor_slices([[1], [2, 3, 4], [5, 6]])).repeat_each(3)
    documents = values(ds)
    assert values(ds.pack(4)) == packed(documents, 4)
    assert sorted(documents_in(values(ds.pack(4, whole=True)))) == sorted(documents)


@pytest.mark.parametrize("dtype", ["?", "u2", "f8", jax.numpy.bfloat16])
def test_pack_joins_long_documents_with_further_axes(dtype):
    documents = [(np.arange(n * 3) % 7).reshape(n, 3).astype(dtype) for n in (100, 0, 156)]
    rows = D.from_tensor_slices(documents).pack(128)["tokens"].as_numpy_iterator()
    assert np.concatenate(list(rows)).tolist() == np.concatenate(documents).tolist()


def test_pack_cuts_all_fields_alike():
    ds = D.from_tensor_slices({"ids": [[1, 2, 3], [4]], "loss": [[0.5, 1, 1], [2.0]]}).pack(2)
    assert [(e["ids"], e["loss"]) for e in values(ds)] == [([1, 2], [0.5, 1]), ([3, 4], [1, 2])]


@pytest.mark.parametrize(
    ("tree", "message"),
    [
        (["text"], "Tokenize"),
        ({"a": [[1]], "b": [[1, 2]]}, "differ in length.*one value for each token"),
        ({"a": [[1]], "name": ["x"]}, "'name'"),
        ({"label": [1]}, "needs a sequence"),
        ({"positions": [[1]]}, "Rename"),
    ],
)
def test_pack_explains_what_it_cannot_take(tree, message):
    with pytest.raises((TypeError, ValueError), match=message):
        list(D.from_tensor_slices(tree).pack(2))


quick = hypothesis.settings(derandomize=True, deadline=None, max_examples=15, database=None)


def numbered(lengths):
    """Documents whose tokens all say which one they are in, counted from 1."""
    return [np.full(length, number) for number, length in enumerate(lengths, 1)]


def pieces(rows, field="tokens", prefix=""):
    """The segments of each row, after a check of their ids and positions."""
    found = []
    for row in rows:
        ids, positions = (np.array(row[prefix + name]) for name in ("segment_ids", "positions"))
        used = np.count_nonzero(ids)
        assert not ids[used:].any()
        assert (np.diff(ids[:used]) >= 0).all()
        own = [ids == number for number in np.unique(ids[:used])]
        assert all(positions[mask].tolist() == list(range(mask.sum())) for mask in own)
        found.append([np.array(row[field])[mask].tolist() for mask in own])
    return found


def documents_in(rows, **names):
    return sorted(piece for row in pieces(rows, **names) for piece in row)


@quick
@hypothesis.given(st.lists(st.integers(0, 12), min_size=1, max_size=40), st.integers(12, 30))
def test_whole_gives_each_document_once_and_the_same_rows_every_way(lengths, size):
    documents = numbered(lengths)
    indexed, *others = (values(make(documents).pack(size, whole=True)) for make in WAYS.values())
    assert documents_in(indexed) == [each.tolist() for each in documents if len(each)]
    assert others == [indexed, indexed]


def test_whole_stays_indexed_and_follows_the_shuffle(tmp_path):
    documents = numbered(np.random.default_rng(0).integers(1, 20, 200))
    ds = WAYS["generated"](documents).cache(tmp_path).skip(50).shuffle(seed=0)
    count = len(ds.pack(32, whole=True))
    rows = values(ds.repeat(2).pack(32, whole=True))
    assert documents_in(rows[:count]) == [each.tolist() for each in documents[50:]]
    assert documents_in(rows[count:]) == documents_in(rows[:count])
    together = [
        {frozenset(p[0] for p in row) for row in pieces(r)} for r in (rows[:count], rows[count:])
    ]
    assert len(together[0] & together[1]) < count / 4
    fixed = ds.repeat(2).map(lambda x: x, host=True).pack(32, whole=True).iterator(0)
    assert rows == jax.tree.map(np.ndarray.tolist, jax.device_get(list(fixed)))
    assert ds.repeat().pack(32, whole=True)[10**12]["segment_ids"][0] == 1


@pytest.mark.parametrize(
    ("low", "high", "least"), [(100, 200, 0.97), (1, 400, 0.99), (5, 60, 0.99)]
)
def test_whole_leaves_little_padding(low, high, least):
    lengths = np.random.default_rng(0).integers(low, high, 3000)
    assert (
        lengths.sum() / 512 / len(WAYS["stored"](numbered(lengths)).pack(512, whole=True)) > least
    )


def test_the_rows_of_whole_never_change():
    rows = values(WAYS["stored"](numbered([5, 3, 4, 2, 6, 1, 3, 3, 7, 2])).pack(10, whole=True))
    assert [[piece[0] for piece in row] for row in pieces(rows)] == [
        [3, 5],
        [1, 4, 7],
        [2, 9],
        [6, 8, 10],
    ]
    fields = {"a": numbered([3, 1, 2, 2, 4]), "b": numbered([1, 3, 2, 1, 1])}
    rows = values(WAYS["stored"](fields).pack({"a": 5, "b": 4}, whole=True))
    assert [[piece[0] for piece in row] for row in pieces(rows, "a", "a_")] == [[2, 5], [4], [1, 3]]


@each_way
def test_a_document_that_is_too_long_is_an_error_or_counted(make):
    ds = make([[1, 1], [2, 2, 2, 2, 2], [3], [4] * 9])
    with pytest.raises(ValueError, match=r"Document 1 has 5 tokens.*too_long='cut'"):
        list(ds.pack(4, whole=True))
    assert documents_in(values(ds.pack(4, whole=True, too_long="drop"))) == [[1, 1], [3]]
    cut = values(ds.pack(4, whole=True, too_long="cut"))
    assert documents_in(cut) == [[1, 1], [2] * 4, [3], [4] * 4]
    for too_long, name in {"cut": "cut_documents", "drop": "dropped_documents"}.items():
        iterator = iter(ds.pack(4, whole=True, too_long=too_long).repeat(3).shuffle(9).batch(2))
        list(iterator)
        assert iterator.stats()[name] == 6
    with pytest.raises(ValueError, match="keeps nothing"):
        next(iter(WAYS["stored"]([[1, 1]]).repeat().pack(1, whole=True, too_long="drop")))


def rows_of(make, fields):
    count = len(next(iter(fields.values())))
    elements = [{name: column[i] for name, column in fields.items()} for i in range(count)]
    return make(fields if make is WAYS["stored"] else elements)


@each_way
@pytest.mark.parametrize("whole", [False, True])
def test_padding_values_and_a_number_for_each_document(make, whole):
    ds = rows_of(make, {"ids": [[1, 2], [3]], "labels": [[5, 6], [7]], "weight": [0.5, 2.0]})
    ds = ds.pack(4, whole=whole, padding_values={"labels": -100})
    (row,) = values(ds)
    assert (row["ids"], row["labels"]) == ([1, 2, 3, 0], [5, 6, 7, -100])
    assert row["weight"] == [0.5, 0.5, 2, 0]
    assert {name: spec.shape for name, spec in ds.element_spec.items()} == dict.fromkeys(row, (4,))


@pytest.mark.parametrize("whole", [False, True])
@quick
@hypothesis.given(
    st.lists(st.tuples(st.integers(1, 9), st.integers(0, 5)), min_size=1, max_size=20),
    st.integers(9, 20),
    st.integers(5, 20),
)
def test_fields_of_different_lengths_keep_their_segments_in_step(whole, lengths, first, second):
    inputs, targets = map(numbered, zip(*lengths, strict=True))
    fields = {"inputs": inputs, "targets": targets, "number": np.arange(len(lengths)) + 1}
    indexed, streamed = (
        values(rows_of(WAYS[way], fields).pack({"inputs": first, "targets": second}, whole=whole))
        for way in ("stored", "generated")
    )
    assert indexed == streamed
    for name in ("inputs", "targets"):
        found = [p for row in pieces(indexed, name, f"{name}_") for p in row]
        if whole:
            assert sorted(found) == [each.tolist() for each in fields[name] if len(each)]
        else:
            assert [t for piece in found for t in piece] == np.concatenate(fields[name]).tolist()
    for row in indexed:
        assert (row["inputs"], row["targets"]) == (row["inputs_number"], row["targets_number"])
        pairs = {
            pair
            for n in ("inputs", "targets")
            for pair in zip(row[f"{n}_segment_ids"], row[n], strict=True)
        }
        assert len(pairs) == len(dict(pairs))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"too_long": "cut"}, "needs whole=True"),
        ({"whole": True, "too_long": "truncate"}, "'error', 'cut' or 'drop'"),
        ({"padding_values": {"label": -100}}, r"names \['label'\]"),
        ({"padding_values": -100}, "does not fit in uint16"),
        ({"length": {"tokens": 2}}, r"the sequences are \['ids'\]"),
    ],
)
def test_pack_refuses_arguments_that_do_not_fit(arguments, message):
    ds = D.from_tensor_slices({"ids": np.ones((3, 2), np.uint16)}).repeat()
    with pytest.raises(ValueError, match=message):
        next(iter(ds.pack(**{"length": 2} | arguments)))


@pytest.mark.parametrize("way", ["generated", "mapped"])
@pytest.mark.slow
def test_a_stream_of_whole_documents_resumes_from_its_window(way, monkeypatch):
    monkeypatch.setattr(stream, "_LEAST_WINDOW_ROWS", 3)
    monkeypatch.setattr(stream, "_WINDOW_ROWS", 3)
    documents = numbered(np.random.default_rng(1).integers(0, 12, 30))
    ds = WAYS[way](documents).repeat(2).pack(10, whole=True, too_long="drop").batch(2)
    iterator, states, rows = ds.as_numpy_iterator(), [], []
    for batch in iterator:
        rows.append(batch["tokens"].tolist())
        states.append(json.dumps(iterator.get_state()))
    for count, state in enumerate(states, 1):
        resumed = ds.as_numpy_iterator()
        resumed.set_state(json.loads(state))
        assert [batch["tokens"].tolist() for batch in resumed] == rows[count:]


@pytest.mark.parametrize(
    "chain",
    [
        lambda ds: ds.skip(3).take(50).repeat(2),
        lambda ds: ds.shuffle(seed=0).repeat(3),
        lambda ds: ds.repeat(3).shuffle(seed=0, reshuffle_each_iteration=False),
        lambda ds: ds.split(0.8, 0.2, seed=0)[0].repeat(2),
        lambda ds: ds.shard(2, 1).shuffle(seed=1),
    ],
)
@pytest.mark.parametrize("lap", [1, 200])
@pytest.mark.slow
def test_sums_that_skip_documents_find_the_same_rows(chain, lap, monkeypatch):
    """Sizes at which a hundred documents take the path of a hundred million."""
    for name, value in {
        "_MOST_SUMS": 13,
        "_CHUNK": 32,
        "_STORED_CHUNK": 17,
        "_LEAST_LAP": lap,
    }.items():
        monkeypatch.setattr(stored, name, value)
    ds = chain(WAYS["stored"](numbered(np.random.default_rng(2).integers(0, 9, 100))))
    expected = packed([x.tolist() for x in ds.iterator(0)], 7)
    assert jax.tree.map(np.ndarray.tolist, jax.device_get(list(ds.pack(7).iterator(0)))) == expected
    assert (
        ds.pack(7)[len(expected) // 2]["tokens"].tolist() == expected[len(expected) // 2]["tokens"]
    )


def test_the_rows_of_many_whole_documents_never_change():
    lengths = np.arange(3000) ** 2 % 211 % 47 + 1
    fields = {"a": numbered(lengths), "b": numbered(lengths[::-1])}
    found = [
        zlib.crc32(ds.batch(4096)[0]["a"].tobytes())
        for ds in (
            WAYS["stored"]({"a": fields["a"]}).pack(100, whole=True),
            WAYS["stored"](fields).pack({"a": 100, "b": 90}, whole=True),
        )
    ]
    assert found == [4078053816, 3147734986]


def test_a_repeated_stream_seldom_has_one_document_twice_in_a_row():
    documents = numbered(np.random.default_rng(0).integers(20, 90, 100))
    rows = pieces(values(WAYS["generated"](documents).repeat(4).pack(300, whole=True)))
    assert sum(len(row) - len({piece[0] for piece in row}) for row in rows) < 10


def test_the_manuals_recipe_reads_no_lengths_and_spreads_a_long_document(tmp_path, monkeypatch):
    ds = WAYS["stored"](numbered([4000, *[10] * 800])).save(tmp_path)
    monkeypatch.setattr(stored.Stored, "_lengths", None)
    batches = values(ds.pack(20).shuffle(seed=0).repeat().batch(32).skip(10**9).take(20))
    assert all(len(np.unique(batch["tokens"])) > 10 for batch in batches)
