"""Text to packed batches against the bare tokenizer, and a map in plain Python against Grain.

    python -m benchmarks.text --data FOLDER [--tokenizer tokenizer.json]

FOLDER holds GSM8K's `test.jsonl`, or a folder `gsm8k` that does. The other input is the source
of Python's own library, a file for each document. The tokenizer is GPT-2's, from the Hugging Face
hub unless a file is given. Its ids are taken as lists, and from tokenizers 1.0 on as arrays too.
The bare side calls the same function on lists of 1,024 texts that are in memory, and drops the
result. Grain gets the best of several settings. Sides take turns, and each figure is the median
of the rounds. Only two cores are used.
"""

import argparse
import concurrent.futures
import contextlib
import functools
import itertools
import json
import multiprocessing
import os
import pathlib
import statistics
import sysconfig
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

import jaxdata as jd

LENGTH, ROWS, TEXTS_AT_ONCE = 2048, 32, 1024
CHARACTERS = 40_000_000
MAP_BATCH = 32
Side = Callable[[], float]


def load_tokenizer(path: str | None) -> Any:
    from tokenizers import Tokenizer

    loaded = (
        Tokenizer.from_file(path) if path else Tokenizer.from_pretrained("openai-community/gpt2")
    )
    return loaded.compile() if hasattr(loaded, "compile") else loaded  # From tokenizers 1.0 on.


def inputs(data: pathlib.Path) -> dict[str, list[str]]:
    (file,) = [*data.glob("test.jsonl"), *data.glob("gsm8k/test.jsonl")]
    problems = map(json.loads, file.read_text("utf-8").splitlines())
    sources = sorted(pathlib.Path(sysconfig.get_path("stdlib")).glob("*.py"))
    return {
        "GSM8K": [f"{problem['question']}\n{problem['answer']}" for problem in problems],
        "Python's library": [source.read_text("utf-8") for source in sources],
    }


def medians(sides: dict[str, Side], rounds: int) -> dict[str, float]:
    rates = [{name: side() for name, side in sides.items()} for _ in range(rounds)]
    return {name: statistics.median(each[name] for each in rates) for name in sides}


def tokenizing(name: str, texts: list[str], tokenizer: Any, rounds: int) -> Iterator[list[str]]:
    def lists(texts: list[str]) -> list[list[int]]:
        return [encoding.ids for encoding in tokenizer.encode_batch(texts)]

    def arrays(texts: list[str]) -> list[np.ndarray]:
        return [np.from_dlpack(encoding.ids_dlpack) for encoding in tokenizer.encode_batch(texts)]

    functions = [lists, arrays] if hasattr(tokenizer.encode(""), "ids_dlpack") else [lists]
    start = time.perf_counter()
    tokens = sum(map(len, lists(texts)))
    copies = max(min(CHARACTERS // sum(map(len, texts)), int(3 / (time.perf_counter() - start))), 1)
    tokens, texts = tokens * copies, texts * copies

    def bare(tokenize: Callable[[list[str]], Any]) -> float:
        start = time.perf_counter()
        for at in range(0, len(texts), TEXTS_AT_ONCE):
            tokenize(texts[at : at + TEXTS_AT_ONCE])
        return tokens / (time.perf_counter() - start)

    def packed(documents: jd.Dataset) -> float:
        batches = documents.pack(LENGTH).batch(ROWS)
        start = time.perf_counter()
        rows = sum(len(batch["tokens"]) for batch in batches.as_numpy_iterator())
        assert rows == -(-tokens // LENGTH)
        return tokens / (time.perf_counter() - start)

    with tempfile.TemporaryDirectory() as folder:
        file = pathlib.Path(folder, "texts.jsonl")
        file.write_text("".join(f"{json.dumps({'text': text})}\n" for text in texts))
        memory, lines = jd.Dataset.from_tensor_slices(texts), jd.read_json_lines(file)["text"]
        for tokenize in functions:
            ways = {
                "in memory": memory.map(tokenize, host=True, batched=True),
                "from JSON Lines": lines.map(tokenize, host=True, batched=True),
            }
            if tokenize is lists:  # Making Python's integers holds the GIL.
                ways["in memory, on_workers()"] = ways["in memory"].on_workers()
                packed(ways["in memory, on_workers()"])
            sides = {way: functools.partial(packed, ds) for way, ds in ways.items()}
            rates = medians({"bare": functools.partial(bare, tokenize), **sides}, rounds)
            for way in ways:
                yield [
                    "Text to packed batches, with the GPT-2 tokenizer: "
                    f"{name}, ids as {tokenize.__name__}, {way}",
                    f"{rates[way] / 1e6:.1f}M tokens/s",
                    f"{rates['bare'] / 1e6:.1f}M, bare and batched",
                    f"{rates[way] / rates['bare']:.0%}",
                    "80%",
                ]


def shingles(text: str) -> np.ndarray:
    """A MinHash signature, as for finding near copies, in nothing but Python."""
    hashes = []
    for word in text.split():
        value = 2166136261
        for character in word:
            value = (value ^ ord(character)) * 16777619 % 2**32
        hashes.append(value)
    return np.array([min((a * h + 1) % 2147483647 for h in hashes) for a in range(1, 65)], np.int32)


def steady_rate(batches: Iterable[Any], seconds: float) -> float:
    """Elements a second, once workers have started and what they made meanwhile is used up."""
    iterator: Any = iter(batches)
    with contextlib.closing(iterator):
        for duration in (0, seconds / 2, seconds):
            start, count = time.perf_counter(), 0
            while count < 4 * MAP_BATCH or time.perf_counter() < start + duration:
                count += len(next(iterator))
        return count / (time.perf_counter() - start)


def loop_rate(texts: list[str], seconds: float) -> float:
    endless = itertools.cycle(texts)
    rows = ([shingles(next(endless)) for _ in range(MAP_BATCH)] for _ in itertools.count())
    return steady_rate((np.stack(each) for each in rows), seconds)


def two_loops_rate(texts: list[str], seconds: float) -> float:
    """What this machine's two cores can do, which is less than twice one if they share a core."""
    with concurrent.futures.ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        return sum(pool.map(loop_rate, [texts] * 2, [seconds] * 2))


def grain_sides(texts: list[str], seconds: float) -> dict[str, Side]:
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()

    def side(workers: int, threads: int, buffer: int) -> float:
        ds = grain.MapDataset.source(texts).repeat().map(shingles).batch(MAP_BATCH)
        read = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=threads * buffer)
        options = grain.MultiprocessingOptions(workers, per_worker_buffer_size=buffer)
        return steady_rate(ds.to_iter_dataset(read).mp_prefetch(options), seconds)

    return {
        f"{workers} workers, {threads} threads, buffer {buffer}": functools.partial(
            side, workers, threads, buffer
        )
        for workers, threads, buffer in [(2, 0, 1), (2, 0, 8), (2, 1, 4), (3, 0, 4)]
    }


def mapping(texts: list[str], rounds: int, seconds: float) -> Iterator[list[str]]:
    indexed = jd.Dataset.from_tensor_slices(texts)
    stream = indexed.filter(lambda text: text != "", host=True).repeat()
    plain = indexed.repeat().map(shingles, host=True).batch(MAP_BATCH)
    spread = plain.on_workers()
    streamed = stream.map(shingles, host=True).batch(MAP_BATCH).on_workers()

    def process(_: Any) -> int:
        time.sleep(0.001)
        return os.getpid()

    start, seen = time.perf_counter(), set()
    pids = jd.Dataset.range(1).repeat().map(process, host=True).on_workers(workers=2)
    with pids.as_numpy_iterator() as made:
        while len(seen) < 2:
            seen.add(int(next(made)))
        started = time.perf_counter() - start

    def ours(ds: jd.Dataset) -> Side:
        return lambda: steady_rate(ds.as_numpy_iterator(), seconds)

    tried = grain_sides(texts, seconds)
    trials = medians(tried, 1)
    best = max(trials, key=trials.__getitem__)
    sides = {"loop": lambda: loop_rate(texts, seconds), "grain": tried[best]}
    sides["two loops"] = lambda: two_loops_rate(texts, seconds)
    sides |= {"plain": ours(plain), "indexed": ours(spread), "a stream": ours(streamed)}
    rates = medians(sides, rounds)
    one = max(rates["loop"], rates["plain"])
    for kind in ("indexed", "a stream"):
        case, own = f"A pure-Python map on two cores: GSM8K, {kind}", f"{rates[kind]:,.0f} texts/s"
        yield [case, own, f"{one:,.0f}, one core", f"{rates[kind] / one:.2f}x", "1.7x"]
        peer = f"{rates['grain']:,.0f}, Grain's mp_prefetch ({best})"
        yield [case, own, peer, f"{rates[kind] / rates['grain']:.2f}x", "over 1x"]
    both = f"{rates['two loops']:,.0f}, two bare processes"
    yield ["The most that two cores give", "", both, f"{rates['two loops'] / one:.2f}x", ""]
    yield ["Two workers start, and each answers", f"{started:.2f} s", "", "", "2 s"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=pathlib.Path, required=True, help="a folder with GSM8K")
    parser.add_argument("--tokenizer", help="a tokenizer.json")
    parser.add_argument("--parts", nargs="+", choices=["tokens", "map"], default=["tokens", "map"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=1.5, help="for each timing of the map")
    args = parser.parse_args()
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])

    texts, parts = inputs(args.data), []
    if "map" in args.parts:  # It times the workers' start, so it comes first.
        parts.append(mapping(texts["GSM8K"], args.rounds, args.seconds))
    if "tokens" in args.parts:
        tokenizer = load_tokenizer(args.tokenizer)
        parts += [tokenizing(*named, tokenizer, args.rounds) for named in texts.items()]
    print("| Case | jaxdata | Beside | Ratio | Target |\n|---|---|---|---|---|")
    for row in itertools.chain(*parts):
        print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
