"""Random chains, against a plain Python model and against their own unbroken runs."""

import json

import pytest
from stream_chains import Chain, plain, run

pytestmark = pytest.mark.filterwarnings("ignore:ignore_errors left out", "ignore:.* has run out")


@pytest.mark.slow(keep=10)
@pytest.mark.parametrize("seed", range(60))
def test_a_chain_gives_what_the_model_does(seed):
    chain = Chain(seed)
    ds = chain.build()
    assert plain(ds.as_numpy_iterator()) == plain(chain.expected), chain
    if seed % 4 == 0:
        assert plain(ds) == plain(chain.expected), chain


@pytest.mark.slow(keep=4)
@pytest.mark.parametrize("seed", range(48))
def test_a_chain_resumes_at_every_position(seed):
    chain = Chain(seed, draws=True)
    elements, states = run(chain.build().take(24).iterator(epoch=seed % 3))
    ds = chain.build().take(24)  # With other seeds, where none were given.
    for position, state in enumerate(states):
        iterator = ds.as_numpy_iterator()
        iterator.set_state(json.loads(state))
        rest, later = run(iterator)
        assert rest == elements[position:], (chain, position)
        if '"stream": null' not in states[-1]:
            assert later == states[position:], "The state depends on timing."
