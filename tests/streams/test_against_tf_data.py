"""Random chains against what tf.data gave. Run `record_tf_data.py` if the chains change."""

import json

import pytest
from record_tf_data import CHAINS, FILE, digest
from stream_chains import Chain

DIGESTS = json.loads(FILE.read_text())["digests"]


def test_the_model_gives_what_tf_data_does():
    assert [digest(Chain(seed).expected) for seed in range(CHAINS)] == DIGESTS


@pytest.mark.slow(keep=10)
@pytest.mark.filterwarnings("ignore:ignore_errors left out", "ignore:.* has run out")
@pytest.mark.parametrize("seed", range(CHAINS))
def test_a_chain_gives_what_tf_data_does(seed):
    chain = Chain(seed)
    assert digest(chain.build().as_numpy_iterator()) == DIGESTS[seed], chain
