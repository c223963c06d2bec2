import numpy as np
import pytest

import jaxdata as jd
from jaxdata import Dataset

pytestmark = pytest.mark.filterwarnings("ignore:cache runs")


def tokens(x):
    return np.full(x % 5 + 1, x)


def rest(iterator):
    return [str(element) for element in iterator]


@pytest.mark.parametrize(
    "make",
    [
        lambda: Dataset.range(40).shuffle().map(tokens, host=True).cache().pack(8),
        lambda: (
            Dataset.range(900).shuffle().take(90).filter(lambda x: x % 2 == 0, host=True).cache()
        ),
        lambda: Dataset.range(2).flat_map(lambda _: Dataset.range(9).shuffle().cache()),
    ],
)
def test_a_rebuilt_recipe_takes_them_from_the_state(make):
    first, second = make().as_numpy_iterator(), make().as_numpy_iterator()
    next(first)
    second.set_state(first.get_state())
    assert rest(second) == rest(first)


def test_a_restore_does_not_swap_the_cache_under_another_iterator():
    def make():
        return Dataset.range(400).shuffle().cache().map(int, host=True).batch(4)

    ds = make()
    live = iter(jd.as_numpy(ds))
    seen = [next(live)]
    restored = iter(ds)
    restored.set_state(iter(make()).get_state())
    next(restored)
    assert sorted(np.concatenate([*seen, *live])) == list(range(400))
