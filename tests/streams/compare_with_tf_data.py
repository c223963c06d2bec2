"""Runs random chains of the deterministic verbs in jaxdata and in tf.data, and compares them.

python tests/streams/compare_with_tf_data.py [--chains 500]    # needs TensorFlow
"""

import argparse
import collections
import os
import sys
import warnings

import stream_chains

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")


class TfData:
    def __init__(self):
        import tensorflow as tf

        self._tf, self.Dataset, self.cut = tf, tf.data.Dataset, {}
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


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--chains", type=int, default=500)
    count, tf_data = parser.parse_args().chains, TfData()
    warnings.simplefilter("ignore")
    verbs, elements, different = collections.Counter(), 0, 0
    for seed in range(count):
        chain = stream_chains.Chain(seed)
        theirs = stream_chains.plain(chain.build(tf_data).as_numpy_iterator())
        ours = stream_chains.plain(chain.build().as_numpy_iterator())
        verbs.update(step.name.partition("[")[0] for step in chain.steps)
        elements += len(theirs)
        if not theirs == ours == stream_chains.plain(chain.expected):
            different += 1
            print(f"Chain {seed} differs: {chain}\n  tf.data: {theirs}\n  jaxdata: {ours}")
    print(", ".join(f"{verb} {uses}" for verb, uses in verbs.most_common()))
    print(f"{count - different} of {count} chains agree, with {elements:,} elements in all.")
    sys.exit(bool(different))


if __name__ == "__main__":
    main()
