"""On a real S3 server, requests that fail or are cut short, and an outage, change no batch."""

import pytest

import jaxdata as jd
from benchmarks.stores import shards


def batches(ds, lanes):
    ds = ds.shuffle(20 if lanes else None, seed=0).batch(16, pad_remainder=True, lanes=lanes)
    with ds.as_numpy_iterator() as iterator:
        for batch in iterator:
            yield {name: column.tolist() for name, column in batch.items()}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("suffix", "lanes"), [("jsonl.gz", 2), ("parquet", 2), ("tfrecord", 2), ("tar", None)]
)
def test_the_batches_are_those_of_local_files(s3, tmp_path, monkeypatch, suffix, lanes):
    monkeypatch.setenv("JAXDATA_CACHE_BYTES", "0")
    files, read = shards.make(suffix, 24, 10, 12_000), getattr(jd, shards.FORMATS[suffix][1])
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    expected = list(batches(read(tmp_path / f"*.{suffix}"), lanes))
    assert sum(sum(batch["valid"]) for batch in expected) == 240

    s3.put(files)
    s3.proxy.set(fail=0.15, cut=0.15, seed=3)
    ds = read(f"{s3.url}/*.{suffix}", storage_options=s3.options)
    s3.proxy.go_away(1)
    assert list(batches(ds, lanes)) == expected
    assert {request.fault for request in s3.proxy.counts().log} == {None, "failed", "cut"}
