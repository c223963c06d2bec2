"""The rows of the table. Each function yields its lines."""

import concurrent.futures
import contextlib
import functools
import importlib.util
import itertools
import json
import os
import time
from typing import NamedTuple

from benchmarks.stores import shards
from benchmarks.stores.lab import Failed, source, together

_PEERS = {"grain": "Grain", "webdataset": "WebDataset", "datasets": "Hugging Face"}
_HOSTS = (1, 2, 4)


class Line(NamedTuple):
    case: str
    target: str
    measured: str
    met: bool | None
    """None if it was not run."""


def _way(pattern, lanes):
    return f"`.{pattern.partition('*.')[2]}`, {'lanes' if lanes else 'saved index'}"


def _size(files):
    return sum(map(len, files.values()))


def first(lab):
    for suffix, ways in (("tar", (16, None)), ("jsonl.gz", (16,)), ("parquet", (16,))):
        sets = [shards.copies(suffix, count, lab.scaled(200), 300) for count in (100, 1000)]
        patterns = [lab.upload(f"first/{suffix}/{len(each)}", each) for each in sets]
        for lanes in ways:
            if not lanes:
                together(lab.prepare, patterns)
            seconds, requests = [], []
            for pattern in patterns:
                with lab.proxy() as proxy:
                    seconds += [lab.host("first_batch", source=source(pattern, proxy), lanes=lanes)]
                    requests += [proxy.counts().requests]
            few, many = seconds
            yield Line(
                f"First batch of 1,000 shards: {_way(pattern, lanes)}",
                "5 s, and twice 100 shards' time",
                f"{many:.2f} s and {requests[1]} requests; 100 take {few:.2f} s and {requests[0]}",
                many <= min(5, 2 * few),
            )


def bytes_(lab):
    ways, records = [], lab.scaled(256)
    for suffix in ("tar", "jsonl.gz", "tfrecord", "array_record", "parquet"):
        files = shards.make(suffix, 8, records, 16_000)
        ways.append((lab.upload(f"bytes/{suffix}", files), _size(files), 8))
        if suffix == "tar":
            ways.append((lab.upload("bytes/indexed", files), _size(files), None))
            lab.prepare(ways[-1][0])
    ratios = []
    for count in _HOSTS:
        with contextlib.ExitStack() as stack:
            proxies = [stack.enter_context(lab.proxy()) for _ in ways]
            tasks = [
                ("epoch", {"source": source(pattern, proxy), "lanes": lanes})
                for (pattern, _, lanes), proxy in zip(ways, proxies, strict=True)
            ]
            for (pattern, *_), *shares in zip(ways, *lab.hosts(count, tasks), strict=True):
                if sorted(itertools.chain(*shares)) != list(range(8 * records)):
                    raise Failed(f"{count} hosts did not give each record of {pattern} once")
            ratios.append([p.counts().bytes / way[1] for p, way in zip(proxies, ways, strict=True)])
    for (pattern, _, lanes), *own in zip(ways, *ratios, strict=True):
        yield Line(
            f"Bytes of an epoch on 1, 2 and 4 hosts: {_way(pattern, lanes)}",
            "1.1 times the data",
            ", ".join(f"{ratio:.3f}" for ratio in own),
            max(own) <= 1.1,
        )


def column(lab):
    records = lab.scaled(80_000)
    files = shards.make("parquet", 4, records, 50, shards.wide_parquet)
    pattern = lab.upload("column", files)
    needed = sum(shards.column_bytes(content, 8) for content in files.values())
    for lanes in (4, None):
        with lab.proxy() as proxy:
            one = source(pattern, proxy, columns=["c7"])
            values = lab.host("epoch", source=one, lanes=lanes, field="c7", batch=8192)
            ratio = proxy.counts().bytes / needed
        if len(values) != 4 * records:
            raise Failed(f"the column had {len(values)} values of {4 * records}")
        yield Line(
            f"One Parquet column of 50: {'lanes' if lanes else 'shuffled whole'}",
            "1.5 times the column",
            f"{ratio:.3f} times its {needed / 1e6:.1f} MB, in {_size(files) / 1e6:.0f} MB",
            ratio <= 1.5,
        )


def imagenet(lab):
    case, target = "`imagenet` from remote tars", "90% of the local rate"
    if not lab.photos:
        yield Line(case, target, "it needs --photos", None)
        return
    paths = sorted(p for p in lab.photos.rglob("*") if p.suffix.lower() in (".jpg", ".jpeg"))
    photos = [path.read_bytes() for path in paths[:1000]]

    def write(numbers, _):
        return shards.tar(numbers, None, [photos[n % len(photos)] for n in numbers], "jpg")

    files = shards.make("tar", 16, lab.scaled(256), None, write)
    local, remote = lab.write("photos", files), lab.upload("photos", files)
    for lanes in (8, None):
        if not lanes:
            together(lab.prepare, [local, remote])
        near = lab.host("imagenet", source=source(local), lanes=lanes)
        with lab.proxy() as proxy:
            far = lab.host("imagenet", source=source(remote, proxy), lanes=lanes)
        measured = f"{far / near:.0%}: {far:,.0f} and {near:,.0f} a second"
        yield Line(f"{case}: {_way(remote, lanes)}", target, measured, far >= 0.9 * near)


def peers(lab):
    for suffix, records, size in (("jsonl.gz", 8000, 1000), ("tar", 600, 16_000)):
        files = shards.make(suffix, 16, lab.scaled(records), size)
        pattern, total = lab.upload(f"public/{suffix}", files), 16 * lab.scaled(records)
        with lab.proxy() as proxy:
            urls = [f"{proxy.url}/bucket/public/{suffix}/{base}" for base in files]
            signed, rates = source(pattern, proxy), {}
            plain = {"reader": signed["reader"], "pattern": urls}
            for title, ours in {"jaxdata": plain, "through `s3://`": signed}.items():
                tried = [lab.host("records", source=ours, lanes=lanes) for lanes in (4, 16)]
                rates[title] = _best(title, tried, total)
            workers = sorted({0, *(min(n * os.cpu_count(), len(urls)) for n in (1, 2))})
            for peer, title in _PEERS.items():
                if importlib.util.find_spec(peer) and (peer != "webdataset" or suffix == "tar"):
                    argument = json.dumps([peer, workers, suffix, urls])
                    tried = json.loads(lab.run("benchmarks.stores.peers", argument))
                    rates[title] = _best(title, tried.values(), total)
        own, _, *others = rates.values()
        yield Line(
            f"Records a second: {_way(pattern, True)}",
            "Ahead of the fastest peer",
            ", ".join(f"{name} {rate:,.0f}" for name, rate in rates.items()),
            own > max(others) if others else None,
        )


def _best(name, tried, total):
    counts, seconds = zip(*tried, strict=True)
    if set(counts) != {total}:
        raise Failed(f"{name} gave {counts} records of {total}")
    return total / min(seconds)


def restart(lab):
    for suffix, records, size in (("tar", 1000, 500), ("tfrecord", 10_000, 200)):
        files = shards.copies(suffix, 200, lab.scaled(records), size)
        start = functools.partial(
            lab.host,
            "first_batch",
            source=source(lab.write(f"restart-{suffix}", files)),
            cache=lab.folder / f"cache-{suffix}",
        )
        once, again = start(), start()
        yield Line(
            f"A second start on 200 local shards: `.{suffix}`, {_size(files) / 1e6:.0f} MB",
            "A tenth of the first",
            f"{again / once:.1%}: {again:.2f} s after {once:.2f} s",
            again <= once / 10,
        )


def faults(lab):
    outage = 30 * min(lab.scale, 1)

    def line(way):
        suffix, lanes = way
        files = shards.make(suffix, 100, lab.scaled(40), 4000)
        pattern = lab.upload(f"faults/{suffix}/{lanes}", files)
        if not lanes:
            lab.prepare(pattern)
        expected = lab.host("digest", source=source(pattern, lab.store), lanes=lanes)
        with (
            lab.proxy(fail=0.05, cut=0.05) as proxy,
            concurrent.futures.ThreadPoolExecutor() as thread,
        ):
            found = thread.submit(lab.host, "digest", source=source(pattern, proxy), lanes=lanes)
            while proxy.counts().bytes < _size(files) / 4 and not found.done():
                time.sleep(0.05)
            proxy.go_away(outage)
            back, same = time.time() + outage / 2, found.result() == expected
            log = proxy.counts().log
        met = [request.fault for request in log]
        if not (after := sum(request.time > back for request in log)):
            raise Failed(f"{pattern} was read before the store went away")
        return Line(
            f"5% fail, 5% are cut, away for {outage:.0f} s: {_way(pattern, lanes)}",
            "The same batches",
            f"{'The same' if same else 'Others'}. Of {len(log):,} requests, {met.count('failed')} "
            f"failed, {met.count('cut')} were cut and {after:,} followed the outage",
            same,
        )

    yield from together(line, [("jsonl.gz", 4), ("parquet", 4), ("tfrecord", 4), ("tar", None)])


ROWS = {
    row.__name__.rstrip("_"): row
    for row in (restart, first, bytes_, column, imagenet, peers, faults)
}
