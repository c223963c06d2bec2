"""Trains a small Flax transformer on packed lines of text.

python examples/language_model.py                              # on Python's own documentation
python examples/language_model.py 'corpus/*.txt' [--tokenizer tokenizer.json] [--cache FOLDER]

Each line is a document. Tokens are bytes, unless a Hugging Face `tokenizers` file is given.
"""

import argparse
import pydoc_data.topics
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jaxdata as jd

Batch = dict[str, jax.Array]
Tokenize = Callable[[str], np.ndarray]
WIDTH = 64


def load_tokenizer(path: str | None) -> tuple[Tokenize, int]:
    """A function from a line to its tokens, and the size of the vocabulary."""
    if path is None:
        return lambda line: np.frombuffer(f"{line}\n".encode(), np.uint8), 256
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(path)
    if hasattr(tokenizer, "compile"):  # From tokenizers 1.0 on.
        tokenizer = tokenizer.compile()
    return lambda line: np.array(tokenizer.encode(line).ids, np.int32), tokenizer.get_vocab_size()


def make_dataset(
    files: list[str], tokenize: Tokenize, cache: str | None, length: int
) -> jd.Dataset:
    """Endless rows of `tokens`, `segment_ids` and `positions`."""
    lines = jd.read_text_lines(files).filter(lambda line: line.strip() != "", host=True)
    # After the cache all lengths are known, so the packed rows are indexed and resume at once.
    return lines.map(tokenize, host=True).cache(cache).shuffle(seed=0).repeat().pack(length)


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
        x = self.tokens(batch["tokens"].astype(jnp.int32)) + self.positions(batch["positions"])
        x += self.attention(self.norm(x), mask=mask)
        x += self.down(nnx.relu(self.up(self.norm(x))))
        return self.logits(self.norm(x))


def loss_of(model: Transformer, batch: Batch) -> jax.Array:
    segments, targets = batch["segment_ids"], batch["tokens"][:, 1:].astype(jnp.int32)
    counted = (segments[:, 1:] == segments[:, :-1]) & (segments[:, 1:] > 0)
    losses = optax.softmax_cross_entropy_with_integer_labels(model(batch)[:, :-1], targets)
    return (losses * counted).sum() / jnp.maximum(counted.sum(), 1)


@nnx.jit
def train_step(model: Transformer, optimizer: nnx.Optimizer, batch: Batch) -> jax.Array:
    loss, gradients = nnx.value_and_grad(loss_of)(model, batch)
    optimizer.update(model, gradients)
    return loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("files", nargs="*", default=[pydoc_data.topics.__file__])
    parser.add_argument("--tokenizer", help="a tokenizer.json")
    parser.add_argument("--cache", help="a folder that keeps the tokens for later runs")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--length", type=int, default=128)
    parser.add_argument("--batch-size", type=int, default=16, help="over all devices")
    args = parser.parse_args()

    tokenize, vocabulary = load_tokenizer(args.tokenizer)
    ds = make_dataset(args.files, tokenize, args.cache, args.length).batch(args.batch_size)
    ds = ds.take(args.steps).prefetch_to_device(jax.sharding.Mesh(jax.devices(), "data"))
    model = Transformer(vocabulary, args.length, nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.adam(5e-3), wrt=nnx.Param)
    for step, batch in enumerate(ds, 1):
        loss = train_step(model, optimizer, batch)
        if step in (1, args.steps) or step % 50 == 0:
            print(f"step {step}: loss {loss:.3f}")


if __name__ == "__main__":
    main()
