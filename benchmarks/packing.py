"""Packing whole documents beside Grain, any step of a large saved corpus, and windows over files.

    python -m benchmarks.packing [--data gsm8k] [--only whole saved windows]

`--data` is a folder with GSM8K's JSON Lines, which are tokenized by GPT-2's tokenizer. The other
inputs are made here. Rates count the whole pass, from building the pipeline to its last batch.
"""

import argparse
import concurrent.futures
import json
import multiprocessing
import pathlib
import tempfile
import time
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

import jaxdata as jd

BATCH, DOCUMENTS, ROUNDS = 32, 20_000, 3
GRAIN_BINS = (32, 256, 2048)
Fields = dict[str, list[np.ndarray]]


def table(*columns: str) -> None:
    print(f"\n| {' | '.join(columns)} |\n|{'---|' * len(columns)}")


def line(*cells: Any) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


# Whole documents.


def gsm8k(folder: pathlib.Path) -> Fields:
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download("openai-community/gpt2", "tokenizer.json"))
    encode = tokenizer.compile().encode
    rows = [json.loads(row) for path in sorted(folder.glob("*.jsonl")) for row in path.open()]
    return {
        name: [np.array(encode(row[name]).ids, np.int32) for row in rows]
        for name in ("question", "answer")
    }


def inputs(data: pathlib.Path | None) -> Iterable[tuple[str, Fields, dict[str, int]]]:
    rng = np.random.default_rng(0)
    if data:
        pairs = gsm8k(data)
        chats = [np.concatenate(pair) for pair in zip(*pairs.values(), strict=True)]
        drawn = rng.integers(len(chats), size=DOCUMENTS)
        yield "GSM8K, once", {"ids": chats}, {"ids": 1024}
        for length in (512, 2048):
            yield "GSM8K, resampled", {"ids": [chats[i] for i in drawn]}, {"ids": length}
        two = {name: [field[i] for i in drawn] for name, field in pairs.items()}
        yield "GSM8K, two fields", two, {"question": 384, "answer": 640}
    lengths = rng.lognormal(5.8, 1, DOCUMENTS).clip(1, 2048).astype(int)
    yield "Log-normal lengths", {"ids": [np.ones(n, np.int32) for n in lengths]}, {"ids": 2048}


def timed_rows(make: Callable[[], Iterable[dict[str, Any]]], name: str) -> tuple[int, float]:
    start = time.perf_counter()
    rows = sum(len(batch[name]) for batch in make())
    return rows, time.perf_counter() - start


def compare(label: str, fields: Fields, lengths: dict[str, int]) -> None:
    import grain

    name = next(iter(fields))
    elements = [dict(zip(fields, row, strict=True)) for row in zip(*fields.values(), strict=True)]
    source = jd.Dataset.from_tensor_slices(fields)

    def theirs(bins: int) -> Any:
        ds = grain.MapDataset.source(elements).to_iter_dataset(grain.ReadOptions(0, 0))
        fit = grain.experimental.BestFitPackIterDataset
        return fit(ds, length_struct=lengths, num_packing_bins=bins, shuffle_bins=False).batch(
            BATCH
        )

    def ours(stream: bool) -> Any:
        ds = (
            jd.Dataset.from_tensor_slices(fields)
            if not stream
            else source.map(dict, host=True, batched=True)
        )
        return ds.pack(lengths, whole=True).batch(BATCH).as_numpy_iterator()

    def share(rows: int) -> str:
        tokens = sum(len(row) for field in fields.values() for row in field)
        return f"{tokens / rows / sum(lengths.values()):.1%}"

    rows, seconds = map(
        min, zip(*(timed_rows(lambda b=b: theirs(b), name) for b in GRAIN_BINS), strict=True)
    )
    cells = [
        label,
        "+".join(map(str, lengths.values())),
        share(rows),
        f"{len(elements) / seconds:,.0f}",
    ]
    for stream in (False, True):
        own, taken = min(timed_rows(lambda s=stream: ours(s), name) for _ in range(ROUNDS))
        cells += [share(own), f"{seconds / taken:.1f}x"]
    line(*cells)


def whole(arguments: argparse.Namespace) -> None:
    print(f"\nWhole documents. Grain's share and its rate are each its best of {GRAIN_BINS} bins.")
    table(
        "Input",
        "Row",
        "Grain: real",
        "documents/s",
        "Indexed: real",
        "rate",
        "Stream: real",
        "rate",
    )
    for case in inputs(arguments.data):
        compare(*case)


# Any step of a large saved corpus.

RECIPES: dict[str, Callable[[jd.Dataset], jd.Dataset]] = {
    "pack(2048).shuffle().repeat()": lambda ds: ds.pack(2048).shuffle(seed=0).repeat(),
    "pack(2048, whole=True).shuffle().repeat()": lambda ds: (
        ds.pack(2048, whole=True).shuffle(seed=0).repeat()
    ),
    "shuffle().repeat().pack(2048)": lambda ds: ds.shuffle(seed=0).repeat().pack(2048),
}


def peak_megabytes() -> int:
    """Unlike `ru_maxrss`, this does not start from that of the parent process."""
    status = pathlib.Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) // 1024


def one_step(folder: str, recipe: str, step: int) -> tuple[float, int]:
    jd.Dataset.range(1)[0]  # JAX has started.
    start = time.perf_counter()
    with RECIPES[recipe](jd.Dataset.load(folder)).batch(BATCH).iterator(0, step) as batches:
        assert next(batches)["tokens"].shape == (BATCH, 2048)
        return time.perf_counter() - start, peak_megabytes()


class Corpus(jd.Source):
    """Documents of 1 to 16 tokens. Neighbours are equally long, so that saving takes a minute."""

    def __init__(self, count: int) -> None:
        self._count = count

    def __len__(self) -> int:
        return self._count

    def spec(self) -> jd.Spec:
        return jd.Spec((None,), np.dtype(np.uint16))

    def read(self, indices: np.ndarray) -> Any:
        lengths = (indices >> 18) * 7 % 16 + 1
        if lengths.min() == lengths.max():
            return np.ones((len(indices), lengths[0]), np.uint16)
        return [np.ones(length, np.uint16) for length in lengths]


def saved(arguments: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = str(arguments.folder or pathlib.Path(scratch, "corpus"))
        documents = jd.Dataset.from_source(Corpus(arguments.documents)).save(folder)
        steps = len(documents.pack(2048)) // BATCH
        print(f"\n{len(documents):,} saved documents, from `Dataset.load` to a batch of {BATCH}.")
        print("Each step is in a new process. The last is at the end of the tenth repetition.")
        chosen = (0, steps // 2, 10 * steps - 1)
        table("Recipe", *(f"Step {step:,}" for step in chosen), "Peak memory")
        spawn = multiprocessing.get_context("spawn")
        with concurrent.futures.ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:
            for recipe in RECIPES:
                runs = [pool.submit(one_step, folder, recipe, step).result() for step in chosen]
                times = (f"{seconds:.2f} s" for seconds, _ in runs)
                line(f"`{recipe}`", *times, f"{max(peak for _, peak in runs)} MB")


# Windows over many files.


def windows(_: argparse.Namespace) -> None:
    files, each, size, batch, steps = 1500, 100_000, 1024, 256, 1500
    tokens = np.random.default_rng(0).integers(50_000, size=files * each, dtype=np.uint16)
    with tempfile.TemporaryDirectory() as name:
        folder = pathlib.Path(name)
        tokens.tofile(folder / "one.bin")
        for number, part in enumerate(np.split(tokens, files)):
            part.tofile(folder / f"part-{number:04}.bin")
        sides = {
            "One file, as a memmap": np.memmap(folder / "one.bin", np.uint16, "r"),
            "One file, by read_tokens": jd.read_tokens(folder / "one.bin", "uint16"),
            f"{files:,} files, by read_tokens": jd.read_tokens(folder / "part-*.bin", "uint16"),
        }
        rates: dict[str, list[float]] = {label: [] for label in sides}
        for _round in range(ROUNDS + 1):
            for label, source in sides.items():
                ds = jd.Dataset.from_windows(source, size + 1, size).shuffle(seed=0).repeat()
                start = time.perf_counter()
                count = sum(len(rows) for rows in ds.batch(batch).take(steps))
                rates[label].append(count / (time.perf_counter() - start))
    print(f"\nShuffled windows of {size + 1} tokens, in batches of {batch}.")
    table("Source", "Windows/s", "Of the memmap", "Of one file")
    best = {label: max(each) for label, each in rates.items()}
    memmap, one, _many = best.values()
    for label, rate in best.items():
        line(label, f"{rate:,.0f}", f"{rate / memmap:.0%}", f"{rate / one:.0%}")


def main() -> None:
    parts = {"whole": whole, "saved": saved, "windows": windows}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=pathlib.Path, help="a folder with GSM8K's JSON Lines")
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--documents", type=int, default=100_000_000, help="in the saved corpus")
    parser.add_argument("--folder", type=pathlib.Path, help="keeps that corpus for later runs")
    arguments = parser.parse_args()
    for name in arguments.only:
        parts[name](arguments)


if __name__ == "__main__":
    main()
