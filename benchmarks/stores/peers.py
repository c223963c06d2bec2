"""One peer's epochs. Its last line has the records and the seconds for each number of workers."""

import gzip
import importlib
import itertools
import json
import multiprocessing
import sys
import tarfile
import time
import urllib.request

BATCH = 256


def _lines(url):
    with urllib.request.urlopen(url) as answer, gzip.open(answer, "rt") as lines:
        yield from map(json.loads, lines)


def _samples(url):
    with urllib.request.urlopen(url) as answer, tarfile.open(fileobj=answer, mode="r|") as tar:
        for key, members in itertools.groupby(tar, lambda member: member.name.split(".")[0]):
            files = {m.name.split(".")[1]: tar.extractfile(m).read() for m in members}
            yield files | {"__key__": key, "cls": int(files["cls"])}


def grain(suffix, urls):
    """It reads neither format itself, so each file is a dataset over Python's own reader."""
    import grain

    class Records(grain.DatasetIterator):
        def __init__(self, url):
            super().__init__()
            self._records = (_samples if suffix == "tar" else _lines)(url)

        def __next__(self):
            return next(self._records)

        def get_state(self):
            return {}

        def set_state(self, state):
            raise NotImplementedError

    class File(grain.IterDataset):
        def __init__(self, url):
            super().__init__()
            self._url = url

        def __iter__(self):
            return Records(self._url)

    files = grain.MapDataset.source(urls).map(File)
    ds = grain.experimental.InterleaveIterDataset(files, cycle_length=2, iter_buffer_size=BATCH)
    return ds.batch(BATCH, batch_fn=list)


def webdataset(suffix, urls):
    import webdataset

    ds = webdataset.WebDataset(urls, shardshuffle=False)
    return ds.map_dict(cls=int).batched(BATCH, collation_fn=None)


def datasets(suffix, urls):
    """Lines stay Arrow tables, which is its quickest form. It reads tars as Python objects."""
    import datasets

    builder = "webdataset" if suffix == "tar" else "json"
    ds = datasets.load_dataset(builder, data_files=urls, split="train", streaming=True)
    if suffix == "tar":
        return (list(zip(*batch.values(), strict=True)) for batch in ds.iter(BATCH))
    return ds.with_format("arrow").iter(BATCH)


def _from_workers(read, workers, suffix, urls):
    """As in a DataLoader: each forked worker reads a share of the files, and sends its batches."""
    context = multiprocessing.get_context("fork")
    queue = context.Queue(4 * workers)

    def work(own):
        try:
            for batch in read(suffix, urls[own]):
                # A slice of a table would be pickled with all the rest of it.
                queue.put(batch if isinstance(batch, list) else batch.take(list(range(len(batch)))))
        finally:
            queue.put(None)

    for number in range(workers):
        context.Process(target=work, args=[slice(number, None, workers)], daemon=True).start()
    for _ in range(workers):
        yield from iter(queue.get, None)


def main(peer, counts, *data):
    for module in (peer, "s3fs"):
        importlib.import_module(module)
    read, results = globals()[peer], {}
    for workers in sorted(counts, reverse=True):  # Forks come before this process has threads.
        start = time.perf_counter()
        batches = _from_workers(read, workers, *data) if workers else read(*data)
        results[workers] = sum(map(len, batches)), time.perf_counter() - start
    print(json.dumps(results))


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
