"""Bad input gives an error that names the op and the fix."""

import functools

import jax
import numpy as np
import pytest
from augment_cases import CASES, seeds

from jaxdata import augment

IMAGE = np.zeros((32, 32, 3), np.uint8)
BY_NAME = {case.name: case for case in reversed(CASES)}
ONE_IMAGE = [name for name in BY_NAME if name not in ("to_float", "normalize")]


def call(name, x=IMAGE, **arguments):
    return BY_NAME[name](jax.random.key(0), x, **arguments)


@pytest.mark.parametrize("name", ONE_IMAGE)
@pytest.mark.parametrize(
    ("shape", "fix"),
    [
        ((8, 32, 32, 3), "batch.*jax.vmap"),
        ((128, 28, 28), "batch.*jax.vmap"),
        ((3, 32, 32), "channels-first.*moveaxis"),
        ((1, 20, 30), "channels-first.*moveaxis"),
        ((784,), "Reshape"),
        ((0, 5, 3), "no pixels"),
    ],
)
def test_not_one_image(name, shape, fix):
    with pytest.raises(ValueError, match=f"^{name}: .*{fix}"):
        call(name, np.zeros(shape, np.uint8))


@pytest.mark.parametrize("shape", [(32, 32, 32), (8, 20, 30), (128, 32, 100), (8, 12, 12)])
def test_a_grey_batch_is_not_one_multispectral_image(shape):
    with pytest.raises(ValueError, match="batch of grey images"):
        augment.flip_up_down(np.zeros(shape, np.uint8))


@pytest.mark.parametrize(
    "shape", [(64, 64, 13), (64, 64, 200), (20, 30, 8), (3, 32, 3), (1, 1, 13), (3, 32)]
)
def test_unusual_images_are_not_refused(shape):
    assert augment.flip_up_down(np.zeros(shape, np.uint8)).shape == shape


@pytest.mark.parametrize("name", [case.name for case in CASES if case.is_random])
def test_not_one_key(name):
    case = BY_NAME[name]
    with pytest.raises(TypeError, match=rf"^{name}: .*jax\.random\.key\(42\)"):
        case(42, IMAGE)
    for key in (None, (1, 2), np.int32([1, 2]), IMAGE):
        with pytest.raises(TypeError, match=r"key comes first.*jax\.random\.key"):
            case(key, IMAGE)
    with pytest.raises(TypeError, match=r"jax\.random\.key"):
        jax.jit(lambda seed: case(seed, IMAGE))(42)
    with pytest.raises(TypeError, match="host=True"):
        case(np.random.default_rng(0), IMAGE)
    for keys in (seeds(2), jax.random.key_data(seeds(2))):
        with pytest.raises(ValueError, match=r"one key.*jax\.vmap"):
            case(keys, IMAGE)


def test_image_before_key():
    with pytest.raises(TypeError, match="key comes first"):
        augment.random_flip_left_right(IMAGE, jax.random.key(0))


@pytest.mark.parametrize(
    ("name", "arguments", "error", "message"),
    [
        ("random_crop", {"size": (16, 64)}, ValueError, r"\(16, 64\).*\(32, 32\).*pad or resize"),
        ("random_crop", {"size": (24, 24, 1)}, ValueError, r"\(height, width, 3\)"),
        ("random_crop", {"size": (24,)}, ValueError, r"\(height, width\)"),
        ("random_crop", {"size": (0, 24)}, ValueError, "at least"),
        ("random_crop", {"size": 24}, TypeError, r"such as \(24, 24\)"),
        ("random_crop", {"size": (24.0, 24.0)}, TypeError, "integers"),
        ("adjust_brightness", {"delta": -63}, ValueError, "-63 / 255"),
        ("adjust_brightness", {"delta": np.nan}, ValueError, "finite"),
        ("adjust_brightness", {"delta": None}, TypeError, "real numbers"),
        ("random_brightness", {"max_delta": 63}, ValueError, "63 / 255"),
        ("random_brightness", {"max_delta": -0.1}, ValueError, "0 or more"),
        ("adjust_contrast", {"contrast_factor": (1, 2)}, ValueError, "one number"),
        ("random_contrast", {"lower": 1.8, "upper": 0.2}, ValueError, "lower=0.2, upper=1.8"),
        ("random_contrast", {"lower": -1}, ValueError, "0 or more"),
        ("normalize", {"mean": (123.7, 116.3, 103.5)}, ValueError, "123.7 / 255"),
        ("normalize", {"mean": (0.5, 0.5)}, ValueError, "one for each channel"),
        ("normalize", {"std": (0.2, 0, 0.2)}, ValueError, "above 0"),
        ("random_crop", {"size": (41, 8), "padding": 4}, ValueError, r"\(40, 40\)"),
        ("central_crop", {"central_fraction": 87.5}, ValueError, "at most 1"),
        ("crop_to_bounding_box", {"offset_height": 29}, ValueError, r"\(4, 3\).*\(32, 32\)"),
        ("crop_to_bounding_box", {"offset_width": -1}, ValueError, "0 or more"),
        ("crop_to_bounding_box", {"offset_width": 0.5}, TypeError, "an integer"),
        ("pad_to_bounding_box", {}, ValueError, "does not fit.*resize_with_crop_or_pad"),
        ("pad", {"padding": (1, 2, 3, 4)}, ValueError, r"\(\(top, bottom\), \(left, right\)\)"),
        ("pad", {"padding": -1}, ValueError, "0 or more"),
        ("pad", {"padding": (1, (2, 3))}, ValueError, "rows of one length"),
        ("pad", {"mode": "wrap"}, ValueError, "'constant', 'reflect', 'edge'"),
        ("pad", {"mode": "reflect", "fill": 0.5}, ValueError, "no effect"),
        ("pad", {"fill": 128}, ValueError, "128 / 255"),
        ("pad", {"fill": (0.1, 0.2)}, ValueError, "3 channels"),
        ("resize", {"method": "lanczos3"}, ValueError, "'nearest', 'bilinear', 'bicubic'"),
        ("resize", {"antialias": "no"}, TypeError, "True or False"),
        ("resize_with_pad", {"target_height": (8, 8)}, TypeError, "an integer"),
        ("resized_crop", {"box": (2, 3, 20, 30)}, ValueError, "Divide pixels"),
        ("resized_crop", {"box": (0.9, 0, 0.1, 1)}, ValueError, "reversed"),
        ("random_resized_crop", {"scale": (1, 0.08)}, ValueError, r"scale=\(0.08, 1\)"),
        ("random_resized_crop", {"scale": (8, 100)}, ValueError, "from 0 to 1"),
        ("random_resized_crop", {"ratio": 1}, ValueError, r"\(lower, upper\)"),
        ("affine", {"scale": 0}, ValueError, "above 0"),
        ("affine", {"method": "bicubic"}, ValueError, "'nearest', 'bilinear'"),
        ("translate", {"offset": (4, 0)}, ValueError, "Divide pixels"),
        ("shear", {"degrees": (0, 90)}, ValueError, "degrees must be angles between"),
        ("shear", {"degrees": 10}, ValueError, r"pair \(y, x\)"),
        ("random_rotate", {"max_degrees": -5}, ValueError, "0 or more"),
        ("random_affine", {"scale": (1.2, 0.8)}, ValueError, "reversed"),
        ("perspective", {"corners": [[0, 0], [0, 1], [1, 0], [1, 1]]}, ValueError, "convex"),
        ("perspective", {"corners": [[0, 0], [0, 31], [31, 31], [31, 0]]}, ValueError, "pixels"),
        ("elastic", {}, ValueError, r"\(32, 32, 2\)"),
        ("random_hue", {"max_delta": 18}, ValueError, "360"),
        ("random_saturation", {"lower": 1, "upper": 0.5}, ValueError, "reversed"),
        ("random_color_jitter", {"brightness": (0.6, 1.4)}, ValueError, "one number"),
        ("adjust_gamma", {"gamma": -1}, ValueError, "0 or more"),
        ("posterize", {"bits": 9}, ValueError, "from 0 to 8"),
        ("random_posterize", {"lower": 7}, ValueError, "reversed"),
        ("solarize", {"threshold": 128}, ValueError, "128 / 255"),
        ("invert", {"max_value": 100}, ValueError, "white at 255"),
        ("random_invert", {"p": 50}, ValueError, "from 0 to 1"),
        ("gaussian_blur", {"kernel_size": 4}, ValueError, "odd"),
        ("random_gaussian_noise", {"stddev": 25}, ValueError, "25 / 255"),
        ("random_cutout", {"size": 16}, TypeError, r"such as \(16, 16\)"),
        ("random_erasing", {"fill": "random"}, ValueError, "'noise'"),
        ("rand_augment", {"magnitude": 31}, ValueError, "from 0 to 30"),
        ("rand_augment", {"num_ops": 1.5}, TypeError, "an integer"),
        ("auto_augment", {"policy": "svhn"}, ValueError, "'imagenet', 'cifar10'"),
        ("aug_mix", {"depth": -1}, ValueError, "1 or more"),
    ],
)
def test_bad_argument_even_when_the_image_is_traced(name, arguments, error, message):
    with pytest.raises(error, match=f"^{name}: .*{message}"):
        jax.jit(functools.partial(call, name, **arguments))(IMAGE)


@pytest.mark.parametrize(
    ("name", "traced", "message"),
    [
        ("central_crop", "central_fraction", "sets a shape"),
        ("resize_with_pad", "target_width", "sets a shape"),
        ("rand_augment", "num_ops", "sets a shape"),
        ("gaussian_blur", "sigma", "Pass kernel_size"),
    ],
)
def test_traced_amount_that_sets_a_shape(name, traced, message):
    arguments = {"kernel_size": None} if name == "gaussian_blur" else {}
    with pytest.raises(TypeError, match=message):
        jax.jit(lambda value: call(name, **{traced: value}, **arguments))(1)


@pytest.mark.parametrize("name", ["random_rot90", "random_transpose"])
def test_a_draw_cannot_change_the_shape(name):
    with pytest.raises(ValueError, match=r"square.*\(32, 20\)"):
        call(name, IMAGE[:, :20])


@pytest.mark.parametrize("name", ["adjust_hue", "rgb_to_grayscale", "color_jitter", "rand_augment"])
def test_colour_needs_rgb_or_grey(name):
    with pytest.raises(ValueError, match=r"RGB.*image\[\.\.\., :3\]"):
        call(name, np.zeros((8, 8, 4), np.uint8))


@pytest.mark.parametrize(("dtype", "label"), [(np.uint8, -1), (bool, 255), (np.int32, 0.5)])
def test_a_mask_must_hold_its_fill(dtype, label):
    with pytest.raises(ValueError, match="cannot hold"):
        call("pad", {"image": IMAGE, "mask": np.zeros((32, 32), dtype)}, mask_fill=label)


def test_traced_size():
    with pytest.raises(TypeError, match=r"functools\.partial"):
        jax.jit(augment.random_crop)(jax.random.key(0), IMAGE, (24, 24))


@pytest.mark.parametrize(
    ("x", "error", "message"),
    [
        ({"img": IMAGE}, ValueError, r"no field 'image', only \['img'\]"),
        ((IMAGE, 3), TypeError, "tuple.*image alone"),
        ({"image": b"\xff\xd8"}, TypeError, "Decode"),
        (None, TypeError, "real numbers"),
        (IMAGE > 0, TypeError, "to_float"),
    ],
)
def test_not_an_image(x, error, message):
    with pytest.raises(error, match=message):
        call("adjust_contrast", x)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"boxes": [[2.0, 3.0, 20.0, 30.0]]}, r"pixels.*\[height, width, height, width\]"),
        ({"objects": {"bbox": np.int32([[2, 3, 20, 30]])}}, "'objects/bbox'.*pixels"),
        ({"keypoints": [[np.nan, np.nan], [5, 9]]}, r"pixels.*\[height, width\]"),
        ({"boxes": np.zeros((2, 5))}, r"shape \(N, 4\)"),
        ({"keypoints": np.zeros((17, 3))}, r"shape \(N, 2\)"),
        ({"boxes": np.zeros((2, 4)), "boxes_valid": np.ones(3, bool)}, "one flag for each row"),
        ({"mask": np.zeros((16, 16))}, "image's height and width"),
    ],
)
def test_bad_annotations(fields, message):
    with pytest.raises(ValueError, match=message):
        augment.flip_left_right({"image": IMAGE, **fields})


def test_traced_boxes_of_integers_are_in_pixels():
    with pytest.raises(ValueError, match=r"int32.*pixels"):
        jax.jit(augment.flip_left_right)({"image": IMAGE, "boxes": np.int32([[2, 3, 20, 30]])})


@pytest.mark.parametrize(
    ("step", "message"),
    [
        ([augment.to_float], r"chain\(\*steps\)"),
        (augment.random_crop, "random_crop.*'size'.*partial"),
        (functools.partial(augment.random_crop, (24, 24)), "bound by name"),
        (lambda rng, x: x, "named `key`"),
    ],
)
def test_chain_refuses_a_step_that_it_could_not_call(step, message):
    with pytest.raises(TypeError, match=message):
        augment.chain(step)


def test_chain_checks_its_key_though_no_step_is_random():
    with pytest.raises(TypeError, match=r"^chain\(to_float\): .*jax\.random\.key\(0\)"):
        augment.chain(augment.to_float)(0, IMAGE)
