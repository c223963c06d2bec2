"""Runs random chains of the deterministic verbs in tf.data, and writes down what each gives.

pip install tensorflow-cpu && python tests/streams/record_tf_data.py
"""

import hashlib
import json
import pathlib

import stream_chains

FILE = pathlib.Path(__file__).with_name("tf_data_outputs.json")
CHAINS = 200


class TfData:
    def __init__(self):
        import tensorflow as tf

        self._tf, self.Dataset, self.cut = tf, tf.data.Dataset, {}
        self.version = tf.__version__
        self.total, self.arange = tf.reduce_sum, tf.range

    def generated(self, count):
        signature = self._tf.TensorSpec((), self._tf.int64)
        return self.Dataset.from_generator(lambda: range(count), output_signature=signature)

    def length(self, x):
        return self._tf.shape(x)[0]

    def call(self, verb, fn, host):
        return verb(fn)

    def checked(self, x, sound):
        with self._tf.control_dependencies([self._tf.Assert(sound, ["a bad element"])]):
            return self._tf.identity(x)


def digest(elements):
    return hashlib.sha256(json.dumps(stream_chains.plain(elements)).encode()).hexdigest()[:12]


if __name__ == "__main__":
    tf_data = TfData()
    chains = (stream_chains.Chain(seed).build(tf_data) for seed in range(CHAINS))
    digests = [digest(ds.as_numpy_iterator()) for ds in chains]
    FILE.write_text(json.dumps({"tensorflow": tf_data.version, "digests": digests}) + "\n")
