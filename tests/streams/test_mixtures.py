"""Mixtures, weighted draws and the shuffle buffer. Their orders are a promise."""

import collections

import numpy as np
import pytest

import jaxdata as jd

D = jd.Dataset


def counted(*bounds):
    return D.from_generator(lambda: range(*bounds))


def numbers(ds, epoch=0):
    return [number for batch in ds.batch(4096).iterator(epoch) for number in batch.tolist()]


PINNED = {
    "buffer": counted(12).shuffle(4, seed=0),
    "sample": D.range(12).sample(range(12), seed=0),
    "mixture": D.sample_from_datasets([D.range(50), D.range(50, 99)], [2, 1], seed=0).take(12),
    "streams": D.sample_from_datasets([counted(500), D.range(500, 999)], [2, 1], 0, True).take(12),
}
ORDERS = {
    "buffer": [[0, 1, 5, 3, 7, 6, 2, 10, 8, 11, 4, 9], [0, 1, 4, 6, 3, 2, 5, 7, 8, 9, 11, 10]],
    "sample": [
        [11, 6, 10, 11, 9, 9, 11, 11, 11, 11, 11, 8],
        [2, 9, 11, 10, 6, 8, 9, 5, 10, 7, 9, 9],
    ],
    "mixture": [
        [0, 1, 2, 50, 51, 3, 4, 5, 6, 7, 52, 8],
        [50, 51, 0, 52, 1, 2, 53, 54, 55, 56, 57, 58],
    ],
    "streams": [
        [0, 1, 2, 3, 500, 4, 5, 6, 7, 8, 9, 10],
        [0, 1, 2, 3, 4, 5, 500, 6, 7, 501, 502, 503],
    ],
}


@pytest.mark.filterwarnings("ignore:.* has run out")
@pytest.mark.parametrize("name", PINNED)
def test_orders_never_change(name):
    assert [numbers(PINNED[name], epoch) for epoch in (0, 1)] == ORDERS[name]


@pytest.mark.parametrize("make", [D.range, counted])
def test_a_mixture_follows_its_weights_and_each_part_its_order(make):
    parts = [make(start, start + 10**6) for start in (0, 10**6, 2 * 10**6)]
    drawn = np.array(numbers(D.sample_from_datasets(parts, [3, 0, 1], seed=1).take(4000)))
    first = drawn[drawn < 10**6]
    assert len(first) == pytest.approx(3000, abs=100)
    assert first.tolist() == list(range(len(first)))
    assert drawn[drawn >= 10**6].tolist() == list(range(2 * 10**6, 2 * 10**6 + 4000 - len(first)))


@pytest.mark.parametrize("make", [D.range, counted])
def test_a_part_that_runs_out_warns_or_stops(make):
    parts = [make(0, 5), make(5, 100)]
    with pytest.warns(UserWarning, match="Dataset 0 .* has run out"):
        assert sorted(numbers(D.sample_from_datasets(parts, seed=0))) == list(range(100))
    stopped = numbers(D.sample_from_datasets(parts, seed=0, stop_on_empty_dataset=True))
    assert set(range(5)) <= set(stopped) <= set(range(30))


def test_a_mixture_of_indexed_parts_starts_anywhere():
    ds = D.sample_from_datasets(
        [D.range(9).shuffle(seed=0).repeat(), D.range(9, 20).repeat()], seed=0
    )
    later = [int(x) for x in ds.take(10**12 + 3).iterator(0, 10**12)]
    assert later == [int(ds[10**12 + i]) for i in range(3)]
    assert "in constant time" in ds.explain()


@pytest.mark.parametrize("weights", [[1, -1], [0, 0], [1], [1, np.nan], [1, np.inf], ["a", "b"]])
def test_bad_weights_are_refused(weights):
    with pytest.raises(ValueError, match=r"[wW]eight"):
        D.sample_from_datasets([D.range(2), D.range(2)], weights)
    with pytest.raises(ValueError, match=r"[wW]eight"):
        D.range(2).sample(weights)


def test_sample_balances_classes():
    labels = np.repeat([0, 1, 2], [2700, 270, 30])
    ds = D.from_tensor_slices(labels).sample(1 / np.bincount(labels)[labels], seed=0)
    assert np.bincount(numbers(ds)) == pytest.approx([1000] * 3, abs=100)


def test_a_buffer_as_long_as_the_stream_gives_every_order_evenly():
    ds = counted(3).shuffle(3, seed=0).repeat(300).batch(3)
    counts = np.array(list(collections.Counter(map(tuple, ds.as_numpy_iterator())).values()))
    assert len(counts) == 6
    assert ((counts - 50) ** 2 / 50).sum() < 20.5


def test_a_buffer_moves_no_element_forward_by_more_than_its_size():
    ds = counted(3000).shuffle(50, seed=0, reshuffle_each_iteration=False)
    order = numbers(ds)
    assert sorted(order) == list(range(3000))
    assert max(np.subtract(order, range(3000))) == 49
    assert numbers(ds, epoch=1) == order


def thirds(make):
    return [make(start, start + 10**6) for start in (0, 10**6, 2 * 10**6)]


@pytest.mark.parametrize("epoch", [0, 1])
@pytest.mark.parametrize("make", [D.range, counted])
def test_weights_change_at_their_positions_and_no_part_starts_again(make, epoch):
    schedule = {0: [1, 1, 0], 1500: [0, 1, 0], "1_507": [3, 0, 1]}
    drawn = np.array(numbers(D.sample_from_datasets(thirds(make), schedule, 0).take(5000), epoch))
    part, within = np.divmod(drawn, 10**6)
    assert np.bincount(part[:1500]) == pytest.approx([750, 750], abs=60)
    assert part[1500:1507].tolist() == [1] * 7
    assert np.bincount(part[1507:]) == pytest.approx([2620, 0, 873], abs=80)
    assert 1 not in part[1507:]
    for number in range(3):
        assert within[part == number].tolist() == list(range((part == number).sum()))


@pytest.mark.filterwarnings("ignore:.* has run out")
@pytest.mark.parametrize("make", [D.range, counted])
@pytest.mark.slow
def test_a_schedule_over_parts_that_end(make):
    parts = [make(0, 30), make(100, 140), make(200, 203)]
    mixed = D.sample_from_datasets(parts, {0: [1, 0, 0], 20: [1, 1, 9], 50: [1, 2, 1]}, seed=0)
    expected = [*range(30), *range(100, 140), *range(200, 203)]
    assert sorted(numbers(mixed, 0)) == sorted(numbers(mixed, 1)) == expected
    iterator, unbroken = mixed.iterator(0), numbers(mixed)
    for position in range(1, 73, 6):
        resumed = mixed.iterator(0)
        next(iterator)
        resumed.set_state(iterator.get_state())
        assert [int(n) for n in resumed] == unbroken[position:]
        [next(iterator) for _ in range(5)]
    with pytest.raises(ValueError, match=r"run out at position 30 .* position 31"):
        numbers(D.sample_from_datasets(parts, {0: [1, 0, 0], 31: [1, 1, 1]}))


@pytest.mark.parametrize(
    ("schedule", "message"),
    [
        ({5: [1, 1]}, "starts at position 0"),
        ({0: [1, 1], "0": [1, 2]}, "each position once"),
        ({0: [1, 1], 2.5: [1, 2]}, "must be an integer"),
        ({0: [1, 1], 2: [1]}, "must be 2 numbers"),
    ],
)
def test_a_bad_schedule_is_refused(schedule, message):
    with pytest.raises((TypeError, ValueError), match=message):
        D.sample_from_datasets([D.range(3), D.range(3)], schedule)


def singly(numbers):
    return np.atleast_1d(numbers)


CHAINS = {
    "batch": lambda ds: ds.batch(10),
    "mixed again": lambda ds: D.sample_from_datasets([ds, D.range(-(10**6), 0)], seed=1).batch(20),
    "filter": lambda ds: ds.filter(lambda n: n % 2 == 0, host=True).batch(5),
    "buffer": lambda ds: ds.filter(lambda n: True, host=True).shuffle(20, seed=0).batch(10),
    "pack": lambda ds: ds.map(singly, host=True).pack(5)["tokens"].batch(2),
}


def resumed_under(make, chain, saved, new, epoch=0):
    """The 30 batches after the 30th, of a restored and of an unbroken run of the new schedule."""
    old, new = (chain(D.sample_from_datasets(thirds(make), w, seed=0)) for w in (saved, new))
    with old.iterator(epoch) as first, new.iterator(0) as second, new.iterator(epoch) as unbroken:
        before = [next(first).tolist() for _ in range(30)]
        second.set_state(first.get_state())
        after = [next(second).tolist() for _ in range(30)]
        return before + after, [next(unbroken).tolist() for _ in range(60)]


@pytest.mark.slow
@pytest.mark.parametrize("chain", CHAINS)
@pytest.mark.parametrize("make", [D.range, counted])
def test_a_state_restores_under_a_schedule_with_the_same_past(make, chain):
    saved, margin = {0: [1, 1, 0], 100: [1, 2, 0], 900: [1, 1, 1]}, 0 if chain == "batch" else 50
    margin += 250 * (chain == "mixed again")
    resumed, unbroken = resumed_under(make, CHAINS[chain], saved, saved | {300 + margin: [0, 1, 5]})
    assert resumed == unbroken
    with pytest.raises(ValueError, match="part at position 270"):
        resumed_under(make, CHAINS[chain], saved, saved | {270: [0, 1, 5]})


@pytest.mark.parametrize("make", [D.range, counted])
@pytest.mark.slow
def test_a_state_from_fixed_weights_takes_a_schedule(make):
    def endless(*bounds):
        return make(*bounds).repeat()

    for parts, position in ((make, 1024), (make, 1100), (endless, 300)):
        new = {0: [1, 1, 0], position: [1, 0, 1]}
        resumed, unbroken = resumed_under(parts, CHAINS["batch"], [1, 1, 0], new, epoch=2)
        assert resumed == unbroken
        first = [n for batch in resumed for n in batch if n < 10**6]
        assert first == list(range(len(first)))
    with pytest.raises(ValueError, match="another recipe"):
        resumed_under(make, CHAINS["batch"], [1, 2, 0], new)
    with pytest.raises(ValueError, match="another schedule"):  # It shuffles far ahead.
        resumed_under(D.range, lambda ds: ds.shuffle(seed=0).batch(10), [1, 1, 0], new)


def test_the_positions_of_a_schedule_count_all_lanes(tmp_path):
    parts = []
    for name in "ab":
        (tmp_path / name).write_text("".join(f"{name}{n}\n" for n in range(40)))
        parts.append(jd.read_text_lines(tmp_path / name).repeat())

    def letters(schedule):
        mixed = D.sample_from_datasets(parts, schedule, seed=0)
        return mixed.map(lambda line: ord(line[0]) - 97, host=True).batch(8, lanes=4).iterator(0)

    with letters([1, 0]) as first, letters({0: [1, 0], 16: [0, 1]}) as second:
        assert [int(next(second).sum()) for _ in range(4)] == [0, 0, 8, 8]
        next(first), next(first)
        second.set_state(first.get_state())
        assert int(next(second).sum()) == 8
        next(first)
        with pytest.raises(ValueError, match="part at position 16"):
            second.set_state(first.get_state())


def given(iterator, prefix="mixture"):
    return [count for name, count in iterator.stats().items() if name.startswith(f"{prefix}_part")]


@pytest.mark.filterwarnings("ignore:.* has run out")
@pytest.mark.parametrize("make", [D.range, counted])
def test_stats_count_what_each_part_has_given(make):
    parts = [make(0, 50), make(1000, 1300), make(2000, 2040)]
    mixed = D.sample_from_datasets(parts, {0: [3, 1, 0], 120: [1, 1, 1]}, seed=0).batch(32)
    iterator, seen = mixed.iterator(1), np.zeros(3, int)
    assert given(iterator) == [0, 0, 0]
    for step, batch in enumerate(iterator):
        seen += np.bincount(batch // 1000, minlength=3)
        assert given(iterator) == seen.tolist()
        if step == 4:
            state, before = iterator.get_state(), seen.copy()
    iterator.set_state(state)
    list(iterator)
    assert given(iterator) == (seen - before).tolist()


@pytest.mark.filterwarnings("ignore:.* has run out")
@pytest.mark.parametrize("make", [D.range, counted])
def test_stats_count_mixtures_within_other_stages(make):
    inner = D.sample_from_datasets([make(5), make(7)])
    iterator = iter(D.sample_from_datasets([inner, make(9)]).filter(bool, host=True).repeat(2))
    list(iterator)
    assert (given(iterator, "mixture_1"), given(iterator)) == ([10, 14], [24, 18])


@pytest.mark.slow
def test_a_config_takes_a_schedule(tmp_path):
    (tmp_path / "mix.yaml").write_text(
        "datasets:\n  train:\n    - sample_from_datasets:\n"
        "        datasets: [[range: 1000], [range: [1000, 2000]]]\n"
        "        weights: {0: [1, 0], 1_0: [0, 1]}\n    - take: 12\n"
    )
    assert numbers(jd.from_config(tmp_path / "mix.yaml")["train"]) == [*range(10), 1000, 1001]
