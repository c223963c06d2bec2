"""Fine-tunes the transformer of language_model.py on packed chats, and learns only the answers.

    python examples/finetune_chats.py RUN 'chats/*.jsonl' [--start PRETRAINING_RUN]

Each line is like {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", ...}]}.
No chat is divided between rows, and one that fits no row is left out and counted. Killed and run
again, it reaches the same weights. `configs/packed_chats.yaml` has this data.
"""

import functools
import itertools
import pathlib
from typing import Any

import orbax.checkpoint.experimental.v1 as ocp
from flax import nnx
from language_model import Tokenize, Transformer, load_tokenizer, options, train

import jaxdata as jd


def encode_chats(chats: dict[str, Any], tokenize: Tokenize) -> dict[str, list[list[Any]]]:
    """Tokens, and a mask of the assistant's own. Every turn is a role's name and then its text."""
    roles, contents = chats["messages"]["role"], chats["messages"]["content"]
    names = iter(tokenize([f"{role}: " for role in itertools.chain(*roles)]))
    texts = iter(tokenize([f"{text}\n" for text in itertools.chain(*contents)]))
    rows: dict[str, list[list[Any]]] = {"tokens": [], "loss_mask": []}
    for chat in roles:
        tokens, mask = [], []
        for role, name, text in zip(chat, names, texts, strict=False):
            tokens += name + text
            mask += [False] * len(name) + [role == "assistant"] * len(text)
        rows["tokens"].append(tokens)
        rows["loss_mask"].append(mask)
    return rows


def make_dataset(files: str, tokenize: Tokenize, folder: pathlib.Path, length: int) -> jd.Dataset:
    """Endless rows of `tokens`, `loss_mask`, `segment_ids` and `positions`."""
    encode = functools.partial(encode_chats, tokenize=tokenize)
    chats = jd.read_json_lines(files, columns=["messages"]).map(encode, host=True, batched=True)
    rows = chats.cache(folder / "tokens").pack(length, whole=True, too_long="drop")
    return rows.shuffle(seed=0).repeat()


def main() -> None:
    parser = options(__doc__)
    parser.add_argument("files", help="JSON Lines of chats")
    parser.add_argument("--start", type=pathlib.Path, help="a run with this tokenizer and length")
    args = parser.parse_args()

    tokenize, vocabulary = load_tokenizer(args.tokenizer)
    model = Transformer(vocabulary, args.length, nnx.Rngs(0))
    if args.start:
        with ocp.training.Checkpointer(args.start.resolve() / "checkpoints") as pretrained:
            wanted = {"model": nnx.state(model)}
            nnx.update(model, pretrained.load_checkpointables(None, wanted)["model"])
    train(model, make_dataset(args.files, tokenize, args.run, args.length), args)


if __name__ == "__main__":
    main()
