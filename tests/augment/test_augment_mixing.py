"""MixUp and CutMix."""

import collections
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxdata as jd
from jaxdata import augment

COUNT = 8
both = pytest.mark.parametrize("mix", [augment.mixup, augment.cutmix])


def make_batch(dtype=np.float32):
    """Row `i` is class `i`, and is white in channel `i` alone: so mean colours are labels."""
    image = np.broadcast_to(np.eye(COUNT)[:, None, None], (COUNT, 10, 10, COUNT))
    return {
        "image": (image * (255 if dtype == np.uint8 else 1)).astype(dtype),
        "label": np.arange(COUNT),
    }


@pytest.mark.slow(keep=1)
@both
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(np.uint8, 0.002), (np.float32, 1e-6), (jnp.bfloat16, 0.004)]
)
def test_labels_match_the_pixels_eagerly_under_jit_and_under_vmap(mix, dtype, tolerance):
    batch, key = make_batch(dtype), jax.random.key(0)
    step = lambda key: mix(key, batch, COUNT, 1.0)  # noqa: E731
    mapped = jax.tree.map(lambda rows: rows[0], jax.vmap(step)(key[None]))
    for result in (step(key), jax.jit(step)(key), mapped):
        assert (result["image"].dtype, result["label"].dtype) == (dtype, np.float32)
        colours = np.float64(result["image"]).mean((1, 2)) / (255 if dtype == np.uint8 else 1)
        np.testing.assert_allclose(colours, result["label"], atol=tolerance)
        np.testing.assert_allclose(result["label"].sum(1), 1, atol=1e-6)
        np.testing.assert_allclose(result["label"], step(key)["label"], atol=1e-6)
        assert len(np.unique(result["label"].diagonal())) > COUNT / 2


@pytest.mark.slow(keep=1)
@both
@pytest.mark.parametrize("flags", ["11111000", "10000000", "01101001", "00000000", "11111111"])
def test_rows_that_are_not_valid_never_leak(mix, flags):
    batch, valid = make_batch(), np.array(list(flags)) == "1"
    batch["image"][~valid], batch["label"][~valid] = np.nan, -1
    results = [mix(jax.random.key(seed), batch | {"valid": valid}, COUNT, 1.0) for seed in range(4)]
    for result in jax.device_get(results):
        np.testing.assert_allclose(
            result["image"][valid].mean((1, 2)), result["label"][valid], atol=1e-6
        )
        np.testing.assert_allclose(result["label"][valid][:, valid].sum(1), 1, atol=1e-6)
        assert result["valid"] is valid or (result["valid"] == valid).all()
    if flags.startswith("11"):
        assert (np.min([r["label"].diagonal() for r in results], axis=0)[valid] < 1).all()


@pytest.mark.slow(keep=1)
@both
def test_alpha_may_be_traced_and_zero_mixes_nothing(mix):
    batch = make_batch()
    traced = jax.jit(lambda alpha: mix(jax.random.key(0), batch, COUNT, alpha))
    np.testing.assert_array_equal(traced(0.0)["image"], batch["image"])
    np.testing.assert_array_equal(traced(0.0)["label"], np.eye(COUNT))
    np.testing.assert_allclose(traced(1e-9)["label"].sum(1), 1, atol=1e-6)
    assert (traced(1.0)["label"] != np.eye(COUNT)).any()


@pytest.mark.slow
@both
def test_gradients_are_finite(mix):
    def loss(image, alpha):
        result = mix(jax.random.key(0), (image, np.arange(COUNT)), COUNT, alpha)
        return (result[0] ** 2).sum() + (result[1] ** 2).sum()

    for alpha in (0.0, 0.01, 1.0):
        slopes = jax.grad(loss, (0, 1))(make_batch()["image"], alpha)
        assert all(np.isfinite(slope).all() for slope in slopes)
        assert slopes[0].any()


def test_mixup_shares_follow_a_beta_distribution():
    labels = np.arange(20_000) % 2
    _, mixed = augment.mixup(jax.random.key(0), (np.zeros(len(labels)), labels), 2, 0.7)
    assert (
        stats.kstest(mixed[np.arange(len(labels)), labels], stats.beta(0.7, 0.7).cdf).pvalue > 1e-5
    )


@pytest.mark.slow
def test_cutmix_pastes_as_much_as_the_papers_rule():
    labels, rng = np.arange(4000) % 2, np.random.default_rng(0)
    _, mixed = augment.cutmix(jax.random.key(0), (np.zeros((4000, 100, 100), bool), labels), 2)
    half, centre = np.sqrt(rng.random((4000, 1))) / 2, rng.random((4000, 2))
    areas = (np.minimum(centre + half, 1) - np.maximum(centre - half, 0)).prod(1)
    assert stats.ks_2samp(mixed[np.arange(4000), 1 - labels], areas).pvalue > 1e-5


def test_cutmix_pastes_the_mask_too():
    batch = make_batch()
    result = augment.cutmix(jax.random.key(0), batch | {"mask": batch["image"].argmax(-1)}, COUNT)
    np.testing.assert_array_equal(result["mask"], result["image"].argmax(-1))


@pytest.mark.slow(keep=1)
@both
@pytest.mark.parametrize(("count", "copies"), [(8, 2), (60, 3), (64, 16), (256, 8)])
@pytest.mark.parametrize("arrange", [np.repeat, np.tile])
@pytest.mark.parametrize("padding", [0, 6])
def test_copies_of_an_example_are_not_mixed_together(mix, count, copies, arrange, padding):
    labels = np.pad(arrange(np.arange(count // copies), copies), (0, padding))
    batch = np.zeros((len(labels), 10, 10), np.float32), labels, np.arange(len(labels)) < count
    mixed = mix(jax.random.key(0), batch[: 2 + bool(padding)], count, 50.0)[1]
    assert ((mixed[:count] > 0).sum(1) == 2).all()


@pytest.mark.slow
def test_declared_images_are_mixed_and_other_fields_of_their_size_refused():
    batch = make_batch() | {"target": make_batch()["image"]}
    for mix in (augment.mixup, augment.cutmix):
        with pytest.raises(ValueError, match=r"'target'.*with_fields"):
            mix(jax.random.key(0), batch, COUNT)
        result = augment.with_fields(mix, images=["target"])(jax.random.key(0), batch, COUNT, 5.0)
        np.testing.assert_array_equal(result["target"], result["image"])
        assert (result["target"] != batch["target"]).any()


def test_the_two_compose_and_keep_containers_and_other_fields():
    key, batch, names = jax.random.key(0), make_batch(), np.array(["a"] * COUNT, object)
    result = augment.mixup(key, augment.cutmix(key, batch | {"id": names}, COUNT), COUNT)
    np.testing.assert_allclose(result["image"].mean((1, 2)), result["label"], atol=1e-6)
    assert result["id"] is names
    Pair = collections.namedtuple("Pair", "x y")
    assert type(augment.mixup(key, Pair(batch["image"], batch["label"][:, None]), COUNT)) is Pair


@pytest.mark.slow
@both
def test_a_mesh_gives_the_same_and_does_not_gather_the_batch(mix):
    batch, key = make_batch() | {"valid": np.arange(COUNT) < 6}, jax.random.key(0)
    expected = mix(key, batch, COUNT)
    for kind in (jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit):
        split = jax.NamedSharding(jax.make_mesh((8,), ("data",), (kind,)), jax.P("data"))
        placed = jax.device_put(batch, split)
        program = jax.jit(lambda batch: mix(key, batch, COUNT)).lower(placed).compile()
        assert not re.search(r"\[8,10,10,8\]\S* all-gather", program.as_text())
        np.testing.assert_allclose(program(placed)["image"], expected["image"], atol=1e-6)
        assert program(placed)["image"].sharding.is_equivalent_to(split, 4)


def test_in_a_loader_with_a_padded_last_batch():
    ds = jd.Dataset.from_tensor_slices(make_batch()).batch(5, pad_remainder=True)
    _, last = jd.as_numpy(ds.random_map(lambda key, b: augment.mixup(key, b, COUNT, 5.0), seed=0))
    assert last["valid"].tolist() == [True] * 3 + [False] * 2
    assert (last["label"][:3] > 0).sum(0).tolist() == [0] * 5 + [2] * 3


@both
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"image": np.zeros((10, 10, 3)), "label": 3}, r"after batch\(\)"),
        ({"label": np.arange(COUNT) + 1}, "holds 8.*from 0 to 7"),
        ({"label": np.arange(COUNT) - 1}, "holds -1"),
        ({"label": np.zeros(COUNT)}, r"astype\(int\)"),
        ({"label": np.zeros((COUNT, 5))}, "Check num_classes"),
        ({"valid": np.ones(3, bool)}, "one flag for each"),
        ({"boxes": np.zeros((COUNT, 2, 4))}, "cannot mix 'boxes'"),
    ],
)
def test_bad_batches(mix, changes, message):
    with pytest.raises(ValueError, match=f"^{mix.__name__}: .*{message}"):
        mix(jax.random.key(0), make_batch() | changes, COUNT)


def test_other_bad_input():
    key, batch = jax.random.key(0), make_batch()
    with pytest.raises(ValueError, match="channels-first"):
        augment.cutmix(key, batch | {"image": np.zeros((COUNT, 3, 10, 10))}, COUNT)
    with pytest.raises(TypeError, match=r"jax\.random\.key\(0\)"):
        augment.mixup(0, batch, COUNT)
    with pytest.raises(TypeError, match="'image' and 'label'"):
        augment.mixup(key, batch["image"], COUNT)
    with pytest.raises(ValueError, match="no field 'label'"):
        augment.mixup(key, {"image": batch["image"]}, COUNT)
