"""`batch(n, lanes=k)` in one process. The readers here fail if they are asked for an index."""

import collections
import itertools
import json
import pathlib
import threading
import time

import jax
import numpy as np
import pytest
from jax.sharding import Mesh
from lane_files import ListFiles, files, numbered

import jaxdata as jd
from jaxdata._inspect.profiling import profile

D = jd.Dataset
STATE = pathlib.Path(__file__).with_name("lanes_state_v2.json")


def first(ds, count):
    with ds.as_numpy_iterator() as batches:
        return list(itertools.islice(batches, count))


def by_lane(ds, lanes, count):
    """What each lane gave in the first batches."""
    rows = np.stack(first(ds, count))
    return rows.reshape(len(rows), lanes, -1).swapaxes(0, 1).reshape(lanes, -1).tolist()


def counted(ds, lanes, size=None):
    """The real rows of a padded pass."""
    batches = ds.batch(size or 2 * lanes, pad_remainder=True, lanes=lanes).as_numpy_iterator()
    return sorted(x for values, valid in batches for x in values[valid].tolist())


def key_of(key, x):
    return jax.random.key_data(key)[1] + 0 * x.astype("uint32")


def test_each_lane_gives_its_own_rows_of_a_batch():
    batches = first(files(3, 2, 1, 2).batch(4, pad_remainder=True, lanes=2), 9)
    assert [(x.tolist(), valid.tolist()) for x, valid in batches] == [
        ([0, 1, 1000, 1001], [True] * 4),
        ([2, 2000, 3000, 3001], [True] * 4),
    ]
    x, valid = first(files(1, 3).batch(4, pad_remainder=True, lanes=2), 2)[1]
    assert (x.tolist(), valid.tolist()) == ([0, 0, 1002, 1002], [False, False, True, False])


def test_lanes_that_share_a_file_parse_only_their_own_records():
    reader = ListFiles(numbered([9]))
    assert counted(reader.ds, 3) == sorted(reader.parsed) == list(range(9))
    assert by_lane(files(6).repeat(1).repeat().batch(3, lanes=3), 3, 2)[0] in (
        [0, 3],
        [1, 4],
        [2, 5],
    )


def test_indexed_data_is_dealt_by_position_and_stays_indexed():
    ds = D.range(7).batch(4, pad_remainder=True, lanes=2)
    assert len(ds) == 2
    assert [part.tolist() for part in ds[0]] == [[0, 2, 1, 3], [True] * 4]
    assert [part.tolist() for part in ds[1]] == [[4, 6, 5, 6], [True, True, True, False]]


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: files(5, 2).concatenate(D.range(50, 57)), [*range(5), *range(50, 57), 1000, 1001]),
        (lambda: D.range(11).filter(lambda x: x % 2 == 0, host=True), [0, 2, 4, 6, 8, 10]),
        (lambda: D.range(5).flat_map(lambda n: D.range(n)), [0, 0, 0, 0, 1, 1, 1, 2, 2, 3]),
        (
            lambda: files(3, 1).interleave(lambda n: D.range(n, n + 2), 2),
            [0, 1, 1, 2, 2, 3, 1000, 1001],
        ),
        (lambda: files(4, 3).batch(2).unbatch(), [0, 1, 2, 3, 1000, 1001, 1002]),
        (lambda: files(2, 2).enumerate().shuffle(3).map(lambda n, x: x), [0, 1, 1000, 1001]),
        (lambda: files(2).repeat(2).prefetch(3), [0, 0, 1, 1]),
        (lambda: files(0, 0), []),
    ],
)
def test_a_padded_pass_gives_each_element_once(make, expected):
    assert counted(make(), 3) == expected


@pytest.mark.filterwarnings("ignore:Dataset . of sample_from_datasets")
def test_a_mixture_deals_each_of_its_parts():
    parts = [files(30, 20, 5).shuffle(4, seed=0), D.range(-40, 0).shuffle(seed=0)]
    expected = [*range(-40, 30), *range(1000, 1020), *range(2000, 2005)]
    assert counted(D.sample_from_datasets(parts, seed=1), 4) == expected
    endless = D.sample_from_datasets([part.repeat() for part in parts], [3, 1], seed=1)
    lanes = np.array(by_lane(endless.batch(40, lanes=4), 4, 50)) < 0
    assert np.abs(lanes.mean(1) - 0.25).max() < 0.07
    assert len({lane.tobytes() for lane in lanes}) == 4


def test_pack_keeps_a_document_in_one_lane():
    ds = files(6, 5, 7).map(lambda x: np.full(x % 4 + 1, x + 1), host=True).pack(5)
    lanes = collections.defaultdict(list)
    for batch in ds.batch(3, pad_remainder=True, lanes=3).as_numpy_iterator():
        for lane in np.flatnonzero(batch["valid"]):
            lanes[lane] += batch["tokens"][lane][batch["segment_ids"][lane] > 0].tolist()
    for lane, records in enumerate(numbered([6, 5, 7])):
        assert lanes[lane] == [x + 1 for x in records for _ in range(x % 4 + 1)]


def test_errors_are_ignored_within_a_lane():
    ds = files(4, 4).map(lambda x: 12 // int(x % 1000) + x * 0, host=True).ignore_errors()
    with pytest.warns(UserWarning, match="left out"):
        assert counted(ds, 2) == [4, 4, 6, 6, 12, 12]


def test_the_batches_before_an_error_are_delivered_and_the_next_is_tried_again():
    broken = {1037}

    def keeps(x):
        if x in broken:
            raise OSError("away")
        return True

    ds = files(60, 60).filter(keeps, host=True).batch(2, pad_remainder=True, lanes=2)
    batches = ds.as_numpy_iterator()
    assert [x[0] for x, _ in itertools.islice(batches, 37)] == list(range(37))
    for _ in range(2):
        with pytest.raises(OSError, match="away"):
            next(batches)
    broken.clear()
    assert [x[1] for x, _ in batches] == list(range(1037, 1060))


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize(
    "make",
    [
        lambda: files(3, 40, 10),
        lambda: files(1, 7, 3, 20, 2, 9),
        lambda: D.range(53).map(lambda x: [x] * 6, host=True).unbatch(),
    ],
)
def test_no_record_is_favoured_by_its_file_or_its_place(make):
    counts = collections.Counter(np.ravel(first(make().repeat().batch(400, lanes=4), 15)).tolist())
    assert counts.keys() == set(counted(make(), 4))
    assert max(counts.values()) < 1.8 * min(counts.values())


def test_a_pattern_in_repeated_indexed_data_starves_no_lane():
    ds = D.range(10).repeat().filter(lambda x: x % 2 == 0, host=True).batch(2, lanes=2)
    assert [set(lane) for lane in by_lane(ds, 2, 60)] == [{0, 2, 4, 6, 8}] * 2


def drawn(rng, x):
    return rng.integers(2**62)


@pytest.mark.parametrize(
    "make",
    [
        lambda ds: ds.random_map(key_of, seed=0).shuffle(3, seed=0).repeat(),
        lambda ds: ds.random_map(drawn, seed=0, host=True).filter(bool, host=True).repeat(),
        lambda ds: ds.repeat().flat_map(lambda _: D.range(2).random_map(drawn, seed=0, host=True)),
        lambda ds: ds.repeat().enumerate().filter(lambda *_: True, host=True).map(lambda n, _: n),
    ],
)
def test_no_two_lanes_or_repetitions_share_a_key(make):
    keys = np.ravel(first(make(files(4, 4, 4)).batch(6, lanes=3), 8))
    assert len(set(keys.tolist())) == len(keys) == 48


def test_a_map_before_repeat_each_draws_once_for_all_the_copies():
    ds = files(3, 3).random_map(drawn, seed=0, host=True).repeat_each(2).repeat()
    batches = np.array(first(ds.batch(4, lanes=2), 6))
    assert (batches[:, ::2] == batches[:, 1::2]).all()
    assert len(np.unique(batches)) == 12


def test_epochs_differ_and_each_can_be_had_again():
    ds = files(9, 9, 9).shuffle(2, seed=0).random_map(lambda key, x: (x, key_of(key, x)), seed=0)
    ds = ds.batch(27, pad_remainder=True, lanes=3)
    (x, keys, _), (y, others, _) = next(iter(ds)), next(iter(ds))
    assert x.tolist() != y.tolist()
    assert not set(keys.tolist()) & set(others.tolist())
    assert next(ds.iterator(1))[1].tolist() == others.tolist()


def test_device_maps_are_one_program_that_compiles_once_and_nothing_is_indexed():
    ds = files(20, 3, 11).map(lambda x: x * 2).shuffle(5, seed=0).repeat().map(lambda x: x + 1)
    ds = ds.batch(16, lanes=4).map(lambda x: x - x.min() % 2)
    ds = ds.prefetch_to_device(Mesh(jax.devices(), "data"), resident=True)
    with iter(ds) as batches:
        made = [next(batches) for _ in range(12)]
        assert batches.stats()["compiles"] == 1
        batches.set_state(batches.get_state())
    assert len(made[0].sharding.device_set) == 8
    assert set(np.ravel(made) // 2) == set(itertools.chain(*numbered([20, 3, 11])))
    assert ds.element_spec.shape == (16,)
    text = ds.explain()
    assert "3 files, dealt among the lanes" in text
    assert text.count("on the device, in the program") == 3
    assert "Hosts:" not in text


def test_the_spec_is_learnt_from_one_lane():
    reader = ListFiles(numbered([900] * 32), piece=900)
    ds = reader.ds.repeat().map(lambda x: np.zeros(3), host=True).batch(32, lanes=32)
    assert ds.element_spec.shape == (32, 3)
    assert reader.opened == list(range(len(reader.opened)))
    assert len(reader.opened) < 32


def test_padded_batch_takes_lanes_if_its_shapes_are_fixed():
    ds = files(3, 1).map(lambda x: {"ids": [int(x) + 1] * (x % 1000), "n": x}, host=True)
    ds = ds.concatenate(files(0).map(lambda x: {"ids": [1], "n": x}, host=True))
    padded = ds.padded_batch(4, {"ids": [2]}, {"ids": -1}, pad_remainder=True, lanes=2)
    batch, last = padded.as_numpy_iterator()
    assert batch["ids"].tolist() == [[-1, -1], [2, -1], [-1, -1], [-1, -1]]
    assert (last["ids"][0].tolist(), last["valid"].tolist()) == ([3, 3], [True] + [False] * 3)
    for shapes in None, {"ids": [None]}, {"n": []}:
        with pytest.raises(ValueError, match="needs fixed shapes"):
            first(ds.padded_batch(4, shapes, pad_remainder=True, lanes=2), 1)


def test_batches_in_lanes_can_be_batched_sliced_and_scanned():
    ds = files(9, 4).batch(2, pad_remainder=True, lanes=2)
    whole = np.array(first(ds, 99))
    assert np.array(first(ds.skip(2).take(3), 99)).tolist() == whole[2:5].tolist()
    outer = first(ds.batch(4), 99)
    assert np.concatenate([x for x, _ in outer]).tolist() == whole[:, 0].tolist()
    total, _ = jd.scan(lambda n, batch: (n + (batch[0] * batch[1]).sum(), None), 0, ds)
    assert total == sum(map(sum, numbered([9, 4])))


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: files(4).repeat().batch(6, lanes=4), "4 does not divide 6"),
        (lambda: files(4).repeat().batch(6, lanes=0), "lanes must be at least 1"),
        (lambda: files(4).batch(4, lanes=2), "repeat.*pad_remainder=True"),
        (lambda: D.range(8).batch(4, True, lanes=2), "repeat.*pad_remainder=True"),
        (lambda: D.from_generator(list).repeat().batch(4, lanes=2), "cannot be dealt.*flat_map"),
        (lambda: counted(files(4).ignore_errors().take(2), 2), r"take\(2\) cannot.*after batch"),
        (lambda: counted(files(4).ignore_errors().shard(2, 0), 2), "shard.*leave it out"),
        (lambda: counted(files(4).take_while(bool), 2), "take_while cannot be dealt"),
        (lambda: counted(D.zip(D.range(3).ignore_errors(), D.range(3)), 2), "zip.*cannot be dealt"),
        (lambda: counted(files(4).repeat().batch(2, lanes=2), 2), "one batch only"),
        (lambda: counted(files(4).batch(2, pad_remainder=True), 2), "only to the batch"),
        (lambda: first(files(0, 0).repeat().batch(2, lanes=2), 1), "never give an element"),
    ],
)
def test_what_cannot_be_dealt_is_refused_with_the_fix(make, words):
    with pytest.raises(ValueError, match=words):
        make()


def test_a_mixture_that_could_stop_in_one_lane_is_not_endless(tmp_path):
    for number, count in enumerate([30, 1]):
        (tmp_path / f"{number}.txt").write_text("1\n" * count)
    parts = [jd.read_text_lines(tmp_path).map(int, host=True), D.range(1).repeat()]
    ds = D.sample_from_datasets(parts, {0: [1, 1], 20: [0, 1]}, 0, stop_on_empty_dataset=True)
    with pytest.raises(ValueError, match="Lanes end at different times"):
        ds.batch(2, lanes=2)


def test_lanes_wait_for_their_files_side_by_side():
    everyone = threading.Barrier(24)
    ds = files(*[2] * 24, on_open=lambda: everyone.wait(30))
    assert len(counted(ds, 24)) == 48


def test_a_limit_on_a_maps_threads_holds_for_all_lanes_together():
    running, most = [], []

    def slow(x):
        running.append(x)
        most.append(len(running))
        time.sleep(0.002)
        return running.pop()

    ds = files(*[6] * 12).map(slow, 2, host=True).ignore_errors()
    assert len(counted(ds, 12)) == 72
    assert max(most) == 2


@pytest.mark.slow
@pytest.mark.parametrize("lanes", [64, 1024])
def test_threads_and_reading_ahead_are_bounded(lanes):
    reader, before = ListFiles([range(10**6)] * lanes, piece=4), threading.active_count()
    ds = reader.ds.filter(lambda _: True, host=True) if lanes == 64 else reader.ds
    ds = ds.repeat().batch(lanes, lanes=lanes)
    assert [batch.tolist() for batch in first(ds, 2)] == [[0] * lanes, [1] * lanes]
    assert max(reader.threads) - before < 200
    assert len(reader.parsed) < 64 * 2100 + 30 * lanes


def test_explain_and_profile_name_lanes_where_hosts_would_read_a_whole_stream():
    ds = D.range(64).ignore_errors().repeat().batch(8)
    spread = ds.prefetch_to_device(Mesh(jax.devices(), "data"))
    assert "lanes" not in ds.explain()
    assert "Hosts: With several hosts, each would read the whole stream" in spread.explain()
    assert "batch(n, lanes=k)" in profile(spread, 0.01)["advice"][0]


def frozen():
    def ids(x):
        return D.range(x, x + 2)

    parts = [files(9, 4, 7).shuffle(3, seed=1).flat_map(ids), D.range(-30, 0).shuffle(seed=2)]
    parts = [part.repeat() for part in [*parts, files(0, 0, 0, 5, 2)]]
    return D.sample_from_datasets(parts, seed=3).batch(6, lanes=2)


def test_a_frozen_state_opens():
    saved = json.loads(STATE.read_text())
    batches = frozen().as_numpy_iterator()
    batches.set_state(saved["state"])
    assert [next(batches).tolist() for _ in saved["rest"]] == saved["rest"]
    assert [batch.tolist() for batch in first(frozen(), 19)[11:]] == saved["rest"]


@pytest.mark.parametrize(
    ("other", "words"),
    [
        (lambda: files(9, 4).repeat().batch(4, lanes=4), "another recipe.*lanes"),
        (lambda: files(9, 5).repeat().batch(4, lanes=2), "data has changed"),
        (lambda: ListFiles([range(1, 10), range(4)]).ds.repeat().batch(4, lanes=2), "has changed"),
    ],
)
def test_a_state_is_refused_by_other_lanes_or_files(other, words):
    state = files(9, 4).repeat().batch(4, lanes=2).iterator(start=3).get_state()
    with pytest.raises(ValueError, match=words):
        iter(other()).set_state(state)


def test_a_changed_inner_dataset_of_a_lane_is_noticed():
    def make(shift):
        return files(3, 3).flat_map(lambda x: D.range(shift, shift + 9)).repeat().batch(2, lanes=2)

    batches = make(0).as_numpy_iterator()
    for _ in range(4):
        next(batches)
    changed = make(1).as_numpy_iterator()
    changed.set_state(batches.get_state())
    with pytest.raises(ValueError, match="has changed"):
        next(changed)
