"""Pretrains a small Flax transformer on a mixture of two corpora, whose weights change on the way.

    python examples/language_model.py RUN    # on Python's own source, and then its documentation
    python examples/language_model.py RUN --web 'web/*.txt' --books 'books/*.txt'

Each line is a document. Tokens are bytes, unless --tokenizer names a Hugging Face tokenizer.json.
The folder RUN keeps the tokens and the checkpoints. Kill the program at any moment and run it
again: it reaches the same weights, bit for bit. `configs/scheduled_mixture.yaml` has this data.
"""

import argparse
import hashlib
import pathlib
import pydoc_data.topics
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint.experimental.v1 as ocp
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxdata as jd

Batch = dict[str, jax.Array]
Tokenize = Callable[[list[str]], list[list[int]]]
WIDTH = 64


def make_dataset(
    corpora: list[str], tokenize: Tokenize, folder: pathlib.Path, length: int, change: int
) -> jd.Dataset:
    """Endless rows of `tokens`, `segment_ids` and `positions`, mixed anew from row `change` on."""
    parts = []
    for number, files in enumerate(corpora):
        lines = jd.read_text_lines(files).map(end_line, host=True)
        # With the tokens stored, the rows are indexed, and a run resumes at once.
        tokens = lines.map(tokenize, host=True, batched=True).cache(folder / f"tokens-{number}")
        # Rows are mixed, and not documents, so that the weights are shares of tokens.
        parts.append(tokens.pack(length).shuffle(seed=0).repeat())
    return jd.Dataset.sample_from_datasets(parts, {0: [0.9, 0.1], change: [0.2, 0.8]}, seed=1)


def end_line(line: str) -> str:
    return f"{line}\n"


def load_tokenizer(path: str | None) -> tuple[Tokenize, int]:
    """A function from many texts to their tokens, and the size of the vocabulary."""
    if path is None:
        return lambda texts: [list(text.encode()) for text in texts], 256
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(path)
    if hasattr(tokenizer, "compile"):  # From tokenizers 1.0 on.
        tokenizer = tokenizer.compile()
    return lambda texts: [e.ids for e in tokenizer.encode_batch(texts)], tokenizer.get_vocab_size()


class Transformer(nnx.Module):
    def __init__(self, vocabulary: int, length: int, rngs: nnx.Rngs) -> None:
        self.tokens = nnx.Embed(vocabulary, WIDTH, rngs=rngs)
        self.positions = nnx.Embed(length, WIDTH, rngs=rngs)
        self.norm = nnx.RMSNorm(WIDTH, use_scale=False, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(2, WIDTH, decode=False, rngs=rngs)
        self.up = nnx.Linear(WIDTH, 4 * WIDTH, rngs=rngs)
        self.down = nnx.Linear(4 * WIDTH, WIDTH, rngs=rngs)
        self.logits = nnx.Linear(WIDTH, vocabulary, rngs=rngs)

    def __call__(self, batch: Batch) -> jax.Array:
        segments = batch["segment_ids"]
        # A token sees the earlier ones of its own document, and no others.
        mask = jnp.tril(segments[:, None, :, None] == segments[:, None, None, :])
        x = self.tokens(batch["tokens"]) + self.positions(batch["positions"])
        x += self.attention(self.norm(x), mask=mask)
        x += self.down(nnx.relu(self.up(self.norm(x))))
        return self.logits(self.norm(x))


def loss_of(model: Transformer, batch: Batch) -> jax.Array:
    """Each token is predicted from those before it, except in padding or outside a `loss_mask`."""
    segments = batch["segment_ids"]
    counted = (segments[:, 1:] == segments[:, :-1]) & (segments[:, 1:] > 0)
    if "loss_mask" in batch:
        counted &= batch["loss_mask"][:, 1:]
    logits, targets = model(batch)[:, :-1], batch["tokens"][:, 1:]
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, targets)
    return (losses * counted).sum() / jnp.maximum(counted.sum(), 1)


@nnx.jit
def train_step(model: Transformer, optimizer: nnx.Optimizer, batch: Batch) -> jax.Array:
    loss, gradients = nnx.value_and_grad(loss_of)(model, batch)
    optimizer.update(model, gradients)
    return loss


def train(model: Transformer, rows: jd.Dataset, args: argparse.Namespace) -> None:
    """The model, the optimizer and the iterator are in one checkpoint."""
    mesh = Mesh(jax.devices(), "data")
    optimizer = nnx.Optimizer(model, optax.adam(5e-3), wrt=nnx.Param)
    both = (model, optimizer)
    nnx.update(both, jax.device_put(nnx.state(both), NamedSharding(mesh, PartitionSpec())))
    checkpointer = ocp.training.Checkpointer(
        args.run.resolve() / "checkpoints",
        preservation_policy=ocp.training.preservation_policies.LatestN(2),
        cleanup_tmp_directories=True,
    )
    with checkpointer, iter(rows.batch(args.batch_size).prefetch_to_device(mesh)) as batches:
        done = checkpointer.latest.step if checkpointer.latest else 0
        if done:
            wanted = {"model": nnx.state(model), "adam": nnx.state(optimizer), "batches": batches}
            loaded = checkpointer.load_checkpointables(done, wanted)
            nnx.update(model, loaded["model"])
            nnx.update(optimizer, loaded["adam"])
        print(f"starting after step {done}", flush=True)
        for step in range(done + 1, args.steps + 1):
            loss = train_step(model, optimizer, next(batches))
            if step in (1, args.steps) or step % args.save_every == 0:
                kept = {"model": nnx.state(model), "adam": nnx.state(optimizer), "batches": batches}
                checkpointer.save_checkpointables(step, kept, force=True)
                print(f"step {step}: loss {loss:.3f}", flush=True)
    weights = b"".join(np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(nnx.state(model)))
    print(f"weights {hashlib.sha256(weights).hexdigest()}")


def options(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description.splitlines()[0])
    parser.add_argument("run", type=pathlib.Path, help="a folder for tokens and checkpoints")
    parser.add_argument("--tokenizer", help="a tokenizer.json")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--save-every", type=int, default=50, help="in steps")
    parser.add_argument("--length", type=int, default=256)
    parser.add_argument("--batch-size", type=int, default=8, help="over all devices")
    return parser


def main() -> None:
    parser = options(__doc__)
    parser.add_argument("--web", default=argparse.__file__, help="most of the rows at first")
    parser.add_argument("--books", default=pydoc_data.topics.__file__, help="most of them later")
    parser.add_argument("--change", type=int, default=200, help="the step after which that is")
    args = parser.parse_args()

    tokenize, vocabulary = load_tokenizer(args.tokenizer)
    change = args.change * args.batch_size
    rows = make_dataset([args.web, args.books], tokenize, args.run, args.length, change)
    train(Transformer(vocabulary, args.length, nnx.Rngs(0)), rows, args)


if __name__ == "__main__":
    main()
