"""Each op against what tf.image and torchvision gave, which `references.npz` holds.

To compare whole images with the libraries themselves, and to write that file again:

    pip install ".[test]" tensorflow-cpu torchvision
    RECORD_REFERENCES=1 pytest tests/augment/test_augment_references.py
"""

import collections
import functools
import os
import pathlib
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from augment_cases import seeds
from scipy import ndimage, stats

from jaxdata import augment
from jaxdata.augment._geometry import sampling
from jaxdata.augment._policies import automatic, steps

RECORDING = bool(os.environ.get("RECORD_REFERENCES"))
if RECORDING:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        # In the other order, the two libraries' copies of LLVM can crash the process.
        import torch
        import torchvision
        from torchvision.transforms import v2

        F, Method = v2.functional, v2.InterpolationMode
        import tensorflow as tf

FILE = pathlib.Path(__file__).with_name("references.npz")
VALUES_STORED = 500
HEIGHT, WIDTH = 37, 52
UNLIKELY = 1e-4


@pytest.fixture(params=[np.uint8, np.float32])
def image(request):
    """Smooth colours and noise, from level 8 to level 240."""
    noise = np.random.default_rng(0).normal(size=(HEIGHT, WIDTH, 3))
    field = ndimage.gaussian_filter(noise, (3, 3, 0)) + 0.03 * noise
    levels = np.round(8 + 232 * (field - field.min()) / np.ptp(field))
    return (levels if request.param == np.uint8 else levels / 255).astype(request.param)


@pytest.fixture(scope="module")
def stored():
    if not RECORDING:
        with np.load(FILE) as arrays:
            yield arrays
        return
    arrays = {"versions": [f"{lib.__name__} {lib.__version__}" for lib in (tf, torch, torchvision)]}
    yield arrays
    np.savez_compressed(FILE, **arrays)


@pytest.fixture
def recorded(stored, request):
    """`recorded(fn)` is the array that `fn` gave. Only a recording calls it."""
    names = (f"{request.node.name} {i}" for i in range(100))
    if RECORDING:
        torch.manual_seed(0)

    def recall(fn):
        name = next(names)
        if RECORDING:
            stored[name] = np.asarray(fn())
        return stored[name]

    return recall


@pytest.fixture
def agrees(recorded):
    """Asserts that an image is close to `theirs()`. Outside a recording, at a sample of places."""

    def check(ours, theirs, levels=1, floats=2e-3, misses=0.0):
        ours = np.asarray(ours)
        whole = np.asarray(theirs()) if RECORDING else None
        places = np.random.RandomState(0).permutation(ours.size)[:VALUES_STORED]
        # The shape comes first. float16 holds those sizes exactly, and pixels closely enough.
        row = recorded(lambda: np.float16([*whole.shape, *whole.ravel()[places]]))
        assert ours.shape == tuple(row[:3])
        got, wanted = (ours, whole) if RECORDING else (ours.ravel()[places], row[3:])
        if ours.dtype == np.uint8:
            wanted = wanted.clip(0, 255)
        errors = np.abs(np.float64(got) - np.float64(wanted))
        close = errors <= (levels if ours.dtype == np.uint8 else floats)
        assert (~close).mean() <= misses, errors.max()

    return check


def in_torch(fn, image, *args, **kwargs):
    planes = torch.from_numpy(np.array(image)).permute(2, 0, 1)
    return fn(planes, *args, **kwargs).permute(1, 2, 0).numpy()


def clipped(image):
    """torchvision clips floats."""
    return image if image.dtype == np.uint8 else image.clip(0, 1)


METHODS = ["nearest", "bilinear", "bicubic"]
SAME_IN_TF = [
    *[(name, ()) for name in ("flip_left_right", "flip_up_down", "transpose", "rgb_to_grayscale")],
    ("per_image_standardization", ()),
    *[("rot90", (k,)) for k in (-1, 0, 1, 2, 7)],
    *[("central_crop", (fraction,)) for fraction in (0.01, 0.33, 0.5, 0.875, 1.0)],
    ("crop_to_bounding_box", (3, 5, 20, 47)),
    ("pad_to_bounding_box", (3, 0, 45, 60)),
    *[("resize_with_crop_or_pad", size) for size in ((20, 61), (40, 21), (37, 52), (1, 1))],
    *[("adjust_brightness", (delta,)) for delta in (-0.3, 0.11)],
    *[("adjust_contrast", (factor,)) for factor in (0.3, 1.9)],
    *[("adjust_saturation", (factor,)) for factor in (0.0, 0.4, 3.0)],
    *[("adjust_hue", (delta,)) for delta in (-1.0, -0.4, 0.07, 0.5)],
    *[("adjust_gamma", amounts) for amounts in ((0.4,), (2.2, 1.3))],
]


@pytest.mark.slow(keep=12)
@pytest.mark.parametrize(("name", "args"), SAME_IN_TF, ids=str)
def test_same_call_in_tf_image(image, agrees, name, args):
    agrees(getattr(augment, name)(image, *args), lambda: getattr(tf.image, name)(image, *args))


def test_colour_spaces_in_tf_image(image, agrees):
    grey, floats = image[..., :1], np.asarray(augment.to_float(image))
    agrees(augment.grayscale_to_rgb(grey), lambda: tf.image.grayscale_to_rgb(tf.constant(grey)))
    agrees(floats, lambda: tf.image.convert_image_dtype(image, tf.float32))
    agrees(augment.rgb_to_hsv(floats), lambda: tf.image.rgb_to_hsv(floats))
    agrees(augment.hsv_to_rgb(floats), lambda: tf.image.hsv_to_rgb(floats))


@pytest.mark.slow(keep=2)
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("antialias", [True, False])
@pytest.mark.parametrize("size", [(16, 20), (74, 31), (90, 131), (1, 2)])
def test_resize_in_tf_image(image, agrees, method, antialias, size):
    ours = augment.resize(image, size, method, antialias=antialias)
    agrees(ours, lambda: tf.image.resize(image, size, method, antialias=antialias))


@pytest.mark.slow
@pytest.mark.parametrize("size", [(16, 16), (20, 99), (64, 48), (33, 47), (224, 224)])
def test_resizing_without_distortion_in_tf_image(image, agrees, size):
    ours = augment.resize_with_pad(image, *size)
    agrees(ours, lambda: tf.image.resize_with_pad(image, *size, antialias=True))
    ours = augment.resize(image, size, preserve_aspect_ratio=True)
    agrees(ours, lambda: tf.image.resize(image, size, preserve_aspect_ratio=True, antialias=True))


CORNERS = np.array([[3, 6], [1, 45], [33, 50], [30, 2]])
FRAME_XY = [[0, 0], [WIDTH, 0], [WIDTH, HEIGHT], [0, HEIGHT]]
FIELD = np.float32(np.random.default_rng(1).uniform(-2, 2, (HEIGHT, WIDTH, 2)))
GRID_FIELD = np.float32(FIELD[None, :, :, ::-1] * [[[[2 / WIDTH, 2 / HEIGHT]]]])
BOX = np.array([4, 9, 30, 41]) / [HEIGHT, WIDTH, HEIGHT, WIDTH]


def torch_affine(x, degrees=0.0, pixels=(0, 0), scale=1.0, shear=(0.0, 0.0)):
    return F.affine(x, -degrees, list(pixels[::-1]), scale, list(shear[::-1]), Method.BILINEAR)


IN_TORCHVISION = {
    "pad": (lambda x: augment.pad(x, ((1, 2), (3, 4))), lambda x: F.pad(x, [3, 1, 4, 2])),
    "reflect": (lambda x: augment.pad(x, 5, mode="reflect"), lambda x: F.pad(x, [5], 0, "reflect")),
    "edge": (lambda x: augment.pad(x, 5, mode="edge"), lambda x: F.pad(x, [5], 0, "edge")),
    "resized_crop": (
        lambda x: augment.resized_crop(x, BOX, (11, 50)),
        lambda x: F.resized_crop(x, 4, 9, 26, 32, [11, 50]),
    ),
    "bicubic_crop": (
        lambda x: augment.resized_crop(x, BOX, (11, 50), "bicubic"),
        lambda x: F.resized_crop(x, 4, 9, 26, 32, [11, 50], Method.BICUBIC),
    ),
    "rotate": (lambda x: augment.rotate(x, 33), lambda x: F.rotate(x, 33, Method.BILINEAR)),
    "translate": (
        lambda x: augment.translate(x, (2.5 / HEIGHT, -7 / WIDTH)),
        lambda x: torch_affine(x, pixels=(2.5, -7)),
    ),
    "shear": (lambda x: augment.shear(x, (10, -25)), lambda x: torch_affine(x, shear=(10, -25))),
    "affine": (
        lambda x: augment.affine(x, 70, (3 / HEIGHT, 5 / WIDTH), 0.8, (-12, 20)),
        lambda x: torch_affine(x, 70, (3, 5), 0.8, (-12, 20)),
    ),
    "perspective": (
        lambda x: augment.perspective(x, CORNERS / [HEIGHT, WIDTH]),
        lambda x: F.perspective(x, FRAME_XY, CORNERS[:, ::-1].tolist()),
    ),
    "elastic": (
        lambda x: augment.elastic(x, FIELD),
        lambda x: F.elastic(x, torch.tensor(GRID_FIELD)),
    ),
    "brightness": (lambda x: augment.color_jitter(x, 1.4), lambda x: F.adjust_brightness(x, 1.4)),
    "contrast": (
        lambda x: augment.color_jitter(x, contrast=1.4),
        lambda x: F.adjust_contrast(x, 1.4),
    ),
    "saturation": (
        lambda x: augment.color_jitter(x, saturation=1.4),
        lambda x: F.adjust_saturation(x, 1.4),
    ),
    "hue": (lambda x: augment.color_jitter(x, hue=-0.2), lambda x: F.adjust_hue(x, -0.2)),
    "invert": (augment.invert, lambda x: F.invert(x)),
    "solarize": (
        lambda x: augment.solarize(x, 0.5),
        lambda x: F.solarize(x, 0.5 if x.is_floating_point() else 128),
    ),
    "autocontrast": (augment.autocontrast, lambda x: F.autocontrast(x)),
    "equalize": (augment.equalize, lambda x: F.equalize(x)),
    "sharpness": (lambda x: augment.adjust_sharpness(x, 2), lambda x: F.adjust_sharpness(x, 2)),
    "blur": (
        lambda x: augment.gaussian_blur(x, 1.7, 9),
        lambda x: F.gaussian_blur(x, [9, 9], [1.7, 1.7]),
    ),
    "cutout": (
        lambda x: augment.cutout(x, BOX),
        lambda x: F.erase(x, 4, 9, 26, 32, torch.tensor(0)),
    ),
}


@pytest.mark.slow(keep=3)
@pytest.mark.parametrize("name", IN_TORCHVISION)
def test_in_torchvision(image, agrees, name):
    ours, theirs = IN_TORCHVISION[name]
    agrees(clipped(ours(image)), lambda: clipped(in_torch(theirs, image)))


@pytest.mark.slow(keep=2)
@pytest.mark.parametrize("bits", range(9))
def test_posterize_in_torchvision(image, agrees, bits):
    levels = np.uint8(np.round(augment.to_float(image) * 255))
    scale = 1 if image.dtype == np.uint8 else 255
    ours = augment.posterize(image, bits)
    agrees(ours, lambda: in_torch(F.posterize, levels, bits) / scale, levels=0)


@pytest.mark.slow
def test_imagenet_eval_in_torchvision(image, agrees):
    def theirs():
        normalize = v2.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
        parts = [v2.Resize(32), v2.CenterCrop(28), v2.ToDtype(torch.float32, True), normalize]
        return in_torch(v2.Compose(parts), image)

    one_level = 1 / 255 / 0.224 if image.dtype == np.uint8 else 0
    agrees(augment.imagenet_eval(image, (28, 28)), theirs, floats=one_level + 2e-3)


def torch_name(op):
    return "AutoContrast" if op.name == "AUTOCONTRAST" else op.name.title().replace("_", "")


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("method", ["nearest", "bilinear"])
@pytest.mark.parametrize("op", steps.Op, ids=lambda op: op.name)
def test_each_step_of_a_policy_in_torchvision(image, agrees, op, method):
    if op.name == "POSTERIZE":  # Its docstring says how floats differ.
        image = np.uint8(np.round(augment.to_float(image) * 255))
    sizes = {"TRANSLATE_X": 5.7, "TRANSLATE_Y": -5.7, "ROTATE": 19, "POSTERIZE": 5}
    size, white = sizes.get(op.name, 0.27), 255 if image.dtype == np.uint8 else 1
    source = sampling.canvas(image, method, "constant", 0, 0)
    ours = steps.apply(
        source, jnp.int32(op), steps.rounded(op, jnp.float32(size)), jnp.float32(white)
    )

    def theirs():
        apply = v2.RandAugment()._apply_image_or_video_transform
        return in_torch(apply, image, torch_name(op), size, Method(method), {"others": None})

    # A place halfway between two pixels may round to either.
    agrees(clipped(ours.image), theirs, misses=2e-3 if method == "nearest" else 0)


def steps_in_torchvision(policy, count):
    """The (op, amount) of each step that it takes."""
    drawn, image = [], torch.zeros(3, HEIGHT, WIDTH, dtype=torch.uint8)

    def record(image, name, magnitude, **_):
        drawn.append((name, magnitude))
        return image

    policy._apply_image_or_video_transform = record
    for _ in range(count):
        policy(image)
    return drawn


FRAME = HEIGHT, WIDTH
POLICIES = {
    "rand": (
        lambda: v2.RandAugment(),
        lambda key: automatic.rand_steps(key, 2, jnp.float32(9), FRAME),
    ),
    "trivial": (lambda: v2.TrivialAugmentWide(), automatic.trivial_steps),
    "imagenet": (
        lambda: v2.AutoAugment(),
        lambda key: automatic.auto_steps(key, "imagenet", FRAME),
    ),
    "cifar10": (
        lambda: v2.AutoAugment(v2.AutoAugmentPolicy.CIFAR10),
        lambda key: automatic.auto_steps(key, "cifar10", FRAME),
    ),
    "mix": (
        lambda: v2.AugMix(6, 1, 1),
        lambda key: [automatic.mix_step(key, "", jnp.float32(6), FRAME, True)],
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", POLICIES)
def test_policies_draw_what_torchvision_draws(recorded, name):
    def tally(drawn):
        unsized = ("AutoContrast", "Equalize", "Invert")
        counts = collections.Counter(
            f"{op} {0 if op in unsized else round(size + 1e-4, 2) + 0}"
            for op, size in drawn
            if op != "Identity"
        )
        return np.transpose(sorted(counts.items()))

    make, draw = POLICIES[name]
    count = 20_000
    theirs = recorded(lambda: tally(steps_in_torchvision(make(), count)))
    ops, sizes = map(np.concatenate, zip(*jax.vmap(draw)(seeds(count)), strict=True))
    names = np.array([torch_name(op) for op in steps.Op])
    ours = tally(zip(names[ops], sizes.tolist(), strict=True))
    assert ours[0].tolist() == theirs[0].tolist()
    table = np.int64([ours[1], theirs[1]])
    assert table[0].sum() == pytest.approx(table[1].sum(), rel=0.02)
    assert stats.chi2_contingency(table).pvalue > UNLIKELY


@pytest.fixture
def same_distribution(recorded):
    """Asserts that each column is distributed as that of `theirs()`. Sorted, they compress well."""

    def check(ours, theirs):
        theirs = recorded(lambda: np.sort(np.float32(theirs()).T))
        for mine, other in zip(np.transpose(ours), theirs, strict=True):
            assert stats.ks_2samp(mine, other, method="asymp").pvalue > UNLIKELY

    return check


@pytest.mark.slow
@pytest.mark.parametrize("frame", [(37, 52), (9, 200)])
def test_windows_are_drawn_as_in_torchvision(same_distribution, frame):
    def their_crops():
        drawn = [v2.RandomResizedCrop(1).make_params([torch.ones(1, *frame)]) for _ in keys]
        return [[d[name] for name in ("top", "left", "height", "width")] for d in drawn]

    def their_erasures():
        return measures(np.stack([v2.RandomErasing()(torch.ones(1, *frame))[0] for _ in keys]))

    def measures(erased):
        rows, columns = (np.asarray(erased == 0).any(axis) for axis in (2, 1))
        return np.transpose([rows.argmax(1), columns.argmax(1), rows.sum(1), columns.sum(1)])

    keys = seeds(4000)
    example = {"image": np.ones(frame), "keypoints": np.float32([[0, 0], [1, 1]])}
    crop = functools.partial(augment.random_resized_crop, size=(1, 1))
    origin, far = np.moveaxis(jax.vmap(crop, (0, None))(keys, example)["keypoints"], 1, 0)
    extent = np.array(frame) / np.asarray(far - origin)
    same_distribution(np.round(np.hstack([-np.asarray(origin) * extent, extent])), their_crops)
    ours = jax.vmap(augment.random_erasing, (0, None))(keys, example["image"])
    same_distribution(measures(ours), their_erasures)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (
            functools.partial(
                augment.random_color_jitter, brightness=0.8, contrast=0.8, saturation=0.8, hue=0.2
            ),
            lambda: v2.ColorJitter(0.8, 0.8, 0.8, 0.2),
        ),
        (augment.random_elastic, lambda: v2.ElasticTransform(fill=None)),
        (
            functools.partial(
                augment.random_affine, max_degrees=40, scale=(0.6, 1.1), max_shear=(0, 20)
            ),
            lambda: v2.RandomAffine(40, None, (0.6, 1.1), 20, Method.BILINEAR),
        ),
        (
            functools.partial(augment.random_gaussian_blur, kernel_size=9),
            lambda: v2.GaussianBlur(9),
        ),
        (augment.random_gaussian_noise, lambda: v2.GaussianNoise(clip=False)),
    ],
    ids=["jitter", "elastic", "affine", "blur", "noise"],
)
def test_random_results_are_distributed_as_in_torchvision(same_distribution, ours, theirs):
    def probes(results):
        r = np.asarray(results)
        return np.hstack([r[:, 20, 24], r[:, 30, 9], np.abs(r - image).mean((1, 2))])

    # Dull and dark enough that torchvision never clips.
    image = np.float32(np.random.default_rng(0).uniform(0.2, 0.26, (48, 48, 3)))
    mine = probes(jax.vmap(ours, (0, None))(seeds(600), image))
    same_distribution(mine, lambda: probes([in_torch(theirs(), image) for _ in range(600)]))


def test_box_forms_in_torchvision(recorded):
    boxes, frame = np.float32([[0.1, 0.2, 0.5, 0.9]]), (HEIGHT, WIDTH)
    voc = augment.boxes_to_voc(boxes, frame)
    coco, centred = (
        recorded(lambda form=form: torchvision.ops.box_convert(torch.tensor(voc), "xyxy", form))
        for form in ("xywh", "cxcywh")
    )
    np.testing.assert_allclose(augment.boxes_to_coco(boxes, frame), coco, 1e-6)
    np.testing.assert_allclose(augment.boxes_to_yolo(boxes), centred / ([WIDTH, HEIGHT] * 2), 1e-6)
