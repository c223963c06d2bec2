"""One case for each op of one image. Every contract test reads this table."""

import dataclasses
import functools
import inspect
from collections.abc import Callable

import augment_models as models
import jax
import numpy as np

from jaxdata import augment

HEIGHT, WIDTH = 6, 7


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    arguments: dict
    # candidates(values, white): what the op may give, in float64; one result unless it is random.
    # None where the draws are too many to list: test_augment_draws.py and others read those back.
    candidates: Callable | None = None
    # Arguments at which the op changes nothing.
    neutral: dict | None = None
    # Arguments that set a shape, or are not numbers.
    static: tuple = ()
    geometric: bool = False
    makes_float: bool = False
    shape: tuple = (HEIGHT, WIDTH)
    # How far a result may be from the nearest candidate, in levels of 255, beyond its rounding.
    slack: float = 0.003

    @property
    def is_random(self):
        return "key" in inspect.signature(getattr(augment, self.name)).parameters

    def __call__(self, key, x, **overrides):
        first = (key, x) if self.is_random else (x,)
        op = augment.with_fields(getattr(augment, self.name), flip_pairs=[])
        result = op(*first, **(self.arguments | overrides))
        return result[1] if self.name == "simclr_views" else result


def plain(name, arguments, model, **options):
    return Case(name, arguments, lambda x, white: [model(x, white)], **options)


def swept(name, arguments, model, lower, upper, **options):
    """A random op that draws one amount, from `lower` to `upper`."""
    amounts = np.linspace(lower, upper, 101)
    return Case(
        name, arguments, lambda x, w: [model(x, w, a) for a in amounts], slack=0.3, **options
    )


def maybe(name, model, **options):
    return Case(name, {"p": 0.9}, lambda x, w: [x, model(x, w)], {"p": 0.0}, **options)


def windows(x, size):
    places = np.ndindex(x.shape[0] - size[0] + 1, x.shape[1] - size[1] + 1)
    return [x[top : top + size[0], left : left + size[1]] for top, left in places]


def _cifar_crops(x, white):
    crops = windows(models.pad(x, 4), x.shape)
    return [models.cifar(view / white) for crop in crops for view in (crop, crop[:, ::-1])]


def _cutouts(x, white):
    return [
        models.covered(x, y - 1, c - 1, y + 1, c + 2, 0.2 * white)
        for y, c in np.ndindex(x.shape[:2])
    ]


def _erasures(x, white):
    return [x] + [models.covered(x, y, c, y + 3, c + 3, 0) for y, c in np.ndindex(4, 5)]


def _box(top, left, height, width):
    return {"offset_height": top, "offset_width": left} | _target(height, width)


def _target(height, width):
    return {"target_height": height, "target_width": width}


TARGET, SQUARE, SAME = ("target_height", "target_width"), (6, 6), {"size": (HEIGHT, WIDTH)}
ONES, RANGE = {"lower": 1.0, "upper": 1.0}, {"lower": 0.6, "upper": 0.8}
MOTION = {"degrees": 20.0, "offset": (0.1, -0.2), "scale": 1.2, "shear": (10.0, -15.0)}
CORNERS = np.array([[0.1, 0.2], [0.0, 0.9], [0.8, 1.1], [1.0, 0.0]])
FIELD = np.stack([np.sin(np.indices((HEIGHT, WIDTH)).sum(0) / k) * 0.7 for k in (3, -4)], axis=-1)
JITTER = {"brightness": 0.9, "contrast": 0.8, "saturation": 0.6, "hue": 0.1}

# These move whole pixels.
GRID = [
    plain("flip_left_right", {}, lambda x, _: x[:, ::-1]),
    plain("flip_up_down", {}, lambda x, _: x[::-1]),
    Case("random_flip_left_right", {}, lambda x, _: [x, x[:, ::-1]]),
    Case("random_flip_up_down", {}, lambda x, _: [x, x[::-1]]),
    plain("rot90", {"k": 3}, lambda x, _: np.rot90(x, 3), neutral={"k": 0}, static=("k",)),
    Case("random_rot90", {}, lambda x, _: [np.rot90(x, k) for k in range(4)], shape=SQUARE),
    plain("transpose", {}, lambda x, _: x.swapaxes(0, 1)),
    Case("random_transpose", {}, lambda x, _: [x, x.swapaxes(0, 1)], shape=SQUARE),
    Case("random_crop", {"size": (4, 5)}, lambda x, _: windows(x, (4, 5)), SAME, ("size",)),
    Case(
        "random_crop",
        SAME | {"padding": 2},
        lambda x, _: windows(models.pad(x, 2), (6, 7)),
        {"padding": 0},
        ("size", "padding"),
    ),
    plain(
        "central_crop",
        {"central_fraction": 0.4},
        lambda x, _: x[1:5, 2:5],
        neutral={"central_fraction": 1},
        static=("central_fraction",),
    ),
    plain(
        "crop_to_bounding_box",
        _box(1, 2, 4, 3),
        lambda x, _: x[1:5, 2:5],
        neutral=_box(0, 0, 6, 7),
        static=TARGET,
    ),
    plain(
        "pad",
        {"padding": ((1, 0), (2, 3))},
        lambda x, _: models.pad(x, ((1, 0), (2, 3))),
        neutral={"padding": 0},
        static=("padding",),
    ),
    plain(
        "pad_to_bounding_box",
        _box(1, 2, 9, 9),
        lambda x, _: models.pad(x, ((1, 2), (2, 0))),
        neutral=_box(0, 0, 6, 7),
        static=TARGET,
    ),
    plain(
        "resize_with_crop_or_pad",
        _target(9, 4),
        lambda x, _: models.pad(x[:, 1:5], ((1, 2), (0, 0))),
        neutral=_target(6, 7),
        static=TARGET,
    ),
]

RESAMPLING = [
    plain(
        "resize",
        {"size": (4, 11)},
        lambda x, _: models.resize(x, (4, 11)),
        neutral=SAME,
        static=("size",),
    ),
    plain(
        "resize_with_pad",
        _target(3, 8),
        lambda x, _: models.pad(models.resize(x, (3, 3)), ((0, 0), (2, 3))),
        neutral=_target(6, 7),
        static=TARGET,
    ),
    plain(
        "resized_crop",
        {"box": (0.5, 1 / 7, 1.0, 6 / 7), "size": (5, 4)},
        lambda x, _: models.resize(x[3:, 1:6], (5, 4)),
        neutral=SAME | {"box": (0, 0, 1, 1)},
        static=("size",),
    ),
    Case(
        "random_resized_crop",
        {"size": (5, 4), "scale": (0.35, 0.4), "ratio": (0.95, 1.05)},
        lambda x, _: [models.resize(w, (5, 4)) for w in windows(x, (4, 4))],
        SAME | {"scale": (1, 1), "ratio": (7 / 6, 7 / 6)},
        ("size",),
    ),
    plain(
        "affine",
        MOTION | {"fill": 0.4},
        lambda x, w: models.affine(x, **MOTION, fill=0.4 * w),
        neutral={"degrees": 0, "offset": (0, 0), "scale": 1, "shear": (0, 0)},
    ),
    Case(
        "random_affine",
        {"max_degrees": 30.0, "max_offset": 0.2, "scale": (0.8, 1.3), "max_shear": (9.0, 15.0)},
        None,
        {"max_degrees": 0, "max_offset": 0, "scale": (1, 1), "max_shear": 0},
    ),
    plain("rotate", {"degrees": -35.0}, lambda x, _: models.affine(x, -35), neutral={"degrees": 0}),
    Case("random_rotate", {"max_degrees": 60.0}, None, {"max_degrees": 0}),
    plain(
        "translate",
        {"offset": (0.2, -0.3)},
        lambda x, _: models.affine(x, offset=(0.2, -0.3)),
        neutral={"offset": (0, 0)},
    ),
    Case("random_translate", {"max_offset": (0.3, 0.4)}, None, {"max_offset": 0}),
    plain(
        "shear",
        {"degrees": (20.0, 30.0)},
        lambda x, _: models.affine(x, shear=(20, 30)),
        neutral={"degrees": (0, 0)},
    ),
    Case("random_shear", {"max_degrees": 30.0}, None, {"max_degrees": 0}),
    plain(
        "perspective",
        {"corners": CORNERS},
        lambda x, _: models.perspective(x, CORNERS),
        neutral={"corners": [[0, 0], [0, 1], [1, 1], [1, 0]]},
    ),
    Case("random_perspective", {"distortion": 0.5}, None, {"distortion": 0}),
    plain(
        "elastic",
        {"displacement": FIELD},
        lambda x, _: models.elastic(x, FIELD),
        neutral={"displacement": FIELD * 0},
    ),
    Case(
        "random_elastic",
        {"alpha": 4.0, "sigma": 2.0, "kernel_size": 5},
        None,
        {"alpha": 0},
        ("kernel_size",),
    ),
]

POLICIES = [
    Case("rand_augment", {"num_ops": 2, "magnitude": 15.0}, None, {"num_ops": 0}, ("num_ops",)),
    Case("trivial_augment", {}),
    Case("auto_augment", {"policy": "cifar10"}, static=("policy",)),
]

RECIPES = [
    Case("cifar_train", {}, _cifar_crops),
    Case("imagenet_train", {"size": (5, 4)}, static=("size",)),
    plain(
        "imagenet_eval",
        {"size": (7, 7)},
        lambda x, w: models.imagenet(models.resize(x, (8, 9))[:7, 1:8] / w),
        static=("size",),
        slack=2.3,
    ),
    Case("simclr_views", {"size": (5, 4), "strength": 1.0}, static=("size",)),
]

COLOUR = [
    plain("adjust_brightness", {"delta": 0.4}, lambda x, w: x + 0.4 * w, neutral={"delta": 0.0}),
    swept(
        "random_brightness",
        {"max_delta": 0.1},
        lambda x, w, a: x + a * w,
        -0.1,
        0.1,
        neutral={"max_delta": 0.0},
    ),
    plain(
        "adjust_contrast",
        {"contrast_factor": 1.7},
        lambda x, _: models.contrast(x, 1.7),
        neutral={"contrast_factor": 1.0},
    ),
    swept("random_contrast", RANGE, lambda x, _, a: models.contrast(x, a), 0.6, 0.8, neutral=ONES),
    plain(
        "adjust_saturation",
        {"saturation_factor": 1.6},
        lambda x, _: models.in_hsv(x, factor=1.6),
        neutral={"saturation_factor": 1.0},
    ),
    swept(
        "random_saturation",
        RANGE,
        lambda x, _, a: models.in_hsv(x, factor=a),
        0.6,
        0.8,
        neutral=ONES,
    ),
    plain(
        "adjust_hue", {"delta": -0.3}, lambda x, _: models.in_hsv(x, -0.3), neutral={"delta": 0.0}
    ),
    swept(
        "random_hue",
        {"max_delta": 0.02},
        lambda x, _, a: models.in_hsv(x, a),
        -0.02,
        0.02,
        neutral={"max_delta": 0.0},
    ),
    plain(
        "adjust_gamma",
        {"gamma": 0.6, "gain": 1.2},
        lambda x, w: 1.2 * w * (x / w) ** 0.6,
        neutral={"gamma": 1.0, "gain": 1.0},
    ),
    swept("random_gamma", RANGE, lambda x, w, a: w * (x / w) ** a, 0.6, 0.8, neutral=ONES),
    Case(
        "color_jitter",
        JITTER,
        lambda x, _: [models.jitter(x, **JITTER)],
        dict.fromkeys(JITTER, 1) | {"hue": 0},
        slack=1.5,
    ),
    Case("random_color_jitter", JITTER, None, dict.fromkeys(JITTER, 0)),
    plain("rgb_to_grayscale", {}, lambda x, _: np.atleast_3d(models.grey(x))),
    plain("grayscale_to_rgb", {}, lambda x, _: models.rgb(x)),
    maybe("random_grayscale", lambda x, _: np.broadcast_to(models.grey(x), x.shape)),
    plain("rgb_to_hsv", {}, lambda x, w: models.to_hsv(x / w) * w),
    plain("hsv_to_rgb", {}, lambda x, w: models.to_rgb(x / w) * w),
    plain("invert", {}, lambda x, w: w - x),
    maybe("random_invert", lambda x, w: w - x),
    plain("posterize", {"bits": 3}, lambda x, w: models.posterize(x, 3, w), neutral={"bits": 8}),
    Case(
        "random_posterize",
        {"lower": 2, "upper": 6},
        lambda x, w: [models.posterize(x, n, w) for n in range(2, 7)],
        {"lower": 8, "upper": 8},
    ),
    plain(
        "solarize",
        {"threshold": 0.65},
        lambda x, w: models.solarize(x, 0.65, w),
        neutral={"threshold": 256 / 255},
    ),
    swept(
        "random_solarize", RANGE, lambda x, w, a: models.solarize(x, a, w), 0.6, 0.8, neutral=ONES
    ),
    plain("autocontrast", {}, models.autocontrast),
    maybe("random_autocontrast", models.autocontrast),
    plain("equalize", {}, models.equalize, shape=(20, 27)),
    maybe("random_equalize", models.equalize, shape=(20, 27)),
    plain(
        "adjust_sharpness",
        {"sharpness_factor": 1.8},
        lambda x, _: models.sharpness(x, 1.8),
        neutral={"sharpness_factor": 1.0},
    ),
    swept(
        "random_sharpness", RANGE, lambda x, _, a: models.sharpness(x, a), 0.6, 0.8, neutral=ONES
    ),
    plain(
        "gaussian_blur",
        {"sigma": 0.9, "kernel_size": 5},
        lambda x, _: models.blur(x, 0.9, 2),
        neutral={"sigma": 0},
        static=("kernel_size",),
    ),
    swept(
        "random_gaussian_blur",
        RANGE | {"kernel_size": 5},
        lambda x, _, a: models.blur(x, a, 2),
        0.6,
        0.8,
        neutral={"lower": 0, "upper": 0},
        static=("kernel_size",),
    ),
    Case("random_gaussian_noise", {"stddev": 0.1}, None, {"stddev": 0}),
    plain(
        "cutout",
        {"box": (0.2, 0.3, 0.7, 1.0), "fill": 0.2},
        lambda x, w: models.covered(x, 1, 2, 4, 7, 0.2 * w),
        neutral={"box": (0.5, 0.5, 0.5, 0.5)},
    ),
    Case("random_cutout", {"size": (2, 3), "fill": 0.2}, _cutouts, {"size": (0, 0)}),
    Case(
        "random_erasing",
        {"p": 0.9, "scale": (0.2, 0.22), "ratio": (0.95, 1.05)},
        _erasures,
        {"p": 0},
    ),
    Case(
        "aug_mix",
        {"severity": 8.0, "width": 2, "depth": 1, "alpha": 1.0},
        static=("width", "depth"),
    ),
]

SCALING = [
    plain("per_image_standardization", {}, lambda x, _: models.standardize(x)),
    plain("to_float", {}, lambda x, w: x / w),
    plain("normalize", {"mean": 0.4, "std": 0.25}, lambda x, w: (x / w - 0.4) / 0.25),
    plain("cifar_eval", {}, lambda x, w: models.cifar(x / w)),
]

GRID, RESAMPLING, POLICIES = (
    [dataclasses.replace(case, geometric=True) for case in cases]
    for cases in (GRID, RESAMPLING, POLICIES)
)
RECIPES = [dataclasses.replace(case, geometric=True, makes_float=True) for case in RECIPES]
SCALING = [dataclasses.replace(case, makes_float=True) for case in SCALING]
CASES = GRID + RESAMPLING + POLICIES + RECIPES + COLOUR + SCALING


def quick_jit(fn):
    """`jax.jit` with less work in XLA's back end, for tests that allow for rounding."""
    return jax.jit(fn, compiler_options=_quick_options())


@functools.cache
def _quick_options():
    options = {"xla_backend_optimization_level": 0}
    try:
        with_old_emitters = options | {"xla_cpu_use_fusion_emitters": False}
        jax.jit(lambda: 0, compiler_options=with_old_emitters)()
    except jax.errors.JaxRuntimeError:  # Newer releases have no such choice.
        return options
    return with_old_emitters


def make_images(shape, dtype):
    """Levels 30 to 225, so that the random cases never saturate; floats run from 0 to 1."""
    levels = np.random.default_rng(0).integers(30, 226, shape)
    return (levels if dtype == np.uint8 else levels / 255).astype(dtype)


def seeds(count):
    """The keys of consecutive seeds, which differ in few bits: the hardest input for a hash."""
    return jax.vmap(jax.random.key)(np.arange(count, dtype=np.uint32))
