"""Writes tiny made-up files in Keras' formats, and what Keras makes of them. It needs Keras."""

import importlib
import json
import pathlib

import numpy as np

FOLDER = pathlib.Path(__file__).parent
WORDS = [
    {},
    {"num_words": 12, "skip_top": 5, "seed": 1},
    {"maxlen": 5, "oov_char": None},
    {"start_char": None, "index_from": 0, "oov_char": 0, "num_words": 9},
    {"start_char": None, "index_from": 1, "oov_char": None, "skip_top": 8},
    {"maxlen": 3},
]
CASES = {
    "boston_housing": [{}, {"test_split": 0.5, "seed": 0}, {"test_split": 0}],
    "imdb": WORDS,
    "reuters": [*WORDS, {"test_split": 0.55}],
}


def main():
    rng = np.random.default_rng(0)

    def texts():
        words = [rng.integers(1, 20, 1 + n % 5).tolist() for n in range(10)]
        return np.array(words, object), rng.integers(0, 46, 10)

    np.savez(FOLDER / "boston_housing.npz", x=rng.integers(0, 99, (7, 13)) / 4, y=np.arange(7.0))
    (x, y), (x_test, y_test) = texts(), texts()
    np.savez_compressed(FOLDER / "imdb.npz", x_train=x, y_train=y, x_test=x_test, y_test=y_test)
    np.savez_compressed(FOLDER / "reuters.npz", x=x, y=y)
    lines = []
    for name, cases in CASES.items():
        module = importlib.import_module(f"keras.src.datasets.{name}")
        module.get_file = lambda fname, **_: FOLDER / fname  # So that nothing is fetched.
        for arguments in cases:
            train, test = module.load_data(**arguments)
            results = [[str(a.dtype), a.shape, a.tolist()] for a in (*train, *test)]
            lines.append(json.dumps({"name": name, "arguments": arguments, "results": results}))
    (FOLDER / "keras_results.json").write_text("[\n" + ",\n".join(lines) + "\n]\n")


if __name__ == "__main__":
    main()
