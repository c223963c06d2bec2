"""A folder or a glob that holds more or less than one dataset is refused, by every reader."""

import os
import random

import pytest
import sample_files as samples
from reader_files import save

import jaxdata as jd
from jaxdata._storage.file_sets import check_shards

PLAIN = [name for name in samples.FORMATS if not name.endswith(".gz")]


@pytest.mark.parametrize("name", [*PLAIN, "a.jsonl.gz"])
@pytest.mark.parametrize(
    ("stems", "cause"),
    [(["train", "test"], "several splits"), (["x-0-of-3", "x-2-of-3"], "lacks number 1")],
)
def test_every_reader_refuses_the_folder_and_takes_the_list(tmp_path, name, stems, cause):
    read, folder = samples.reader(name), tmp_path / "train_runs"
    saved = [save(folder / (stem + name[1:]), samples.content(name)) for stem in stems]
    for typed in [folder, folder / "*", [folder]]:
        with pytest.raises(ValueError, match=cause):
            read(typed)
    assert samples.letters(read(saved)) == "a" * 32


def _read(folder, names, pattern):
    for name in names.split():
        save(folder / name, "line\n")
    return jd.read_text_lines(folder / pattern)


@pytest.mark.parametrize(
    ("names", "pattern", "cause"),
    [
        ("train/a val/a", "", "splits"),
        ("train/a val/a", "*/a", "splits"),
        ("TrainSet.txt TestSet.txt", "", "splits"),
        ("training_data validation_data", "", "splits"),
        ("val-0 test-17", "", "splits"),
        ("val-0 test-0 test-extra", "", "splits"),
        ("train test " + " ".join("abcdefghijklmnopqrstuvwxyz"), "", "splits"),
        ("x-0001-of-2000", "", "shards"),
        ("train_test/train train_test/test", "", "splits"),
        ("split=train/a split=test/a", "", "splits"),
        ("x-00001-of-00002", "", "number 0"),
        ("x-1-of-3-ab12.txt x-3-of-3-cd34.txt", "*.txt", "number 2"),
        ("x_0_of_3 x_1_of_3", "x*", "number 2"),
        ("x-0-of-8 x-2-of-8", "x-[0-2]-of-8", "number 1"),
        ("a/x-0-of-2 a/x-1-of-2 b/x-0-of-2", "", "number 1"),
        ("x-0-of-2 x-1-of-2 x-0-of-1", "", "two sets of shards"),
        ("a.gz a.xz", "", "twice"),
    ],
)
def test_refused(tmp_path, names, pattern, cause):
    with pytest.raises(ValueError, match=cause):
        _read(tmp_path, names, pattern)


@pytest.mark.parametrize(
    ("names", "pattern", "count"),
    [
        ("train_runs/test-0 train_runs/test-1", "", 2),
        ("train test", "train*", 1),
        ("train test", "{train,test}", 2),
        ("train extra", "", 2),
        ("constraint latest interval device", "", 4),
        ("blood_test dev_notes", "", 2),
        ("train_robbery turing_test " + " ".join("abcdefghijklmnopqrstuvwxyz"), "", 28),
        ("week_12_of_2023 week_12_of_2024", "", 2),
        ("val-0 validation-1", "", 2),
        ("train_test_notes a", "", 2),
        ("split=train/a split=test/a", "split=*", 2),
        ("x-1-of-2 x-2-of-2", "", 2),
        ("a/x-0-of-2 b/x-1-of-2", "", 2),
        ("x-00-of-20 x-10-of-20 x-11-of-20", "x-?0-of-20", 2),
        ("x-1-of-8 x-2-of-8", "x-[12]-of-8", 2),
        ("x-1-of-8", "x-1-of-8", 1),
        ("x-1-of-8", "x-1-*", 1),
        ("[a]-1-of-8", "[a]-1-of-8", 1),
        ("train-0-of-1 test-0-of-2", "train-*", 1),
        ("part-00000 part-00002", "", 2),
    ],
)
def test_taken(tmp_path, names, pattern, count):
    assert len(_read(tmp_path, names, pattern)) == count


def test_any_shard_that_is_taken_away_is_missed():
    rng = random.Random(0)
    for _ in range(300):
        total, first, width = rng.randint(2, 30), rng.randint(0, 1), rng.choice([1, 5])
        names = [f"d/v2-{n:0{width}}-of-{total:0{width}}.x" for n in range(first, first + total)]
        check_shards("d", names)
        del names[rng.randrange(total)]
        with pytest.raises(ValueError, match=f"only {total - 1} of the {total}"):
            check_shards("d", names, rng.choice(["*", "v2-*", "*.x"]))


def test_list_files_misses_a_shard_and_takes_any_split(tmp_path):
    for name in ["train-0-of-1", "test-0-of-2"]:
        save(tmp_path / name, "")
    assert len(jd.Dataset.list_files(tmp_path / "*-0-*")) == 2
    with pytest.raises(ValueError, match="lacks number 1"):
        jd.Dataset.list_files(tmp_path / "test-*")


@pytest.mark.parametrize("pattern", ["", "*/a", "**", "**/a", "locked/*"])
def test_a_folder_that_may_not_be_listed_is_not_passed_over(tmp_path, monkeypatch, pattern):
    assert len(_read(tmp_path, "open/a locked/a", pattern)) == 2 - ("locked" in pattern)
    scandir = os.scandir

    def guarded(path):  # The tests may run as root, whom no mode stops.
        if "locked" in str(path):
            raise PermissionError(13, "Permission denied", path)
        return scandir(path)

    monkeypatch.setattr(os, "scandir", guarded)
    with pytest.raises(PermissionError, match="locked"):
        jd.read_text_lines(tmp_path / pattern)
