"""Plain models of the ops in float64, made of NumPy, SciPy, Pillow and the standard library."""

import colorsys

import numpy as np
from PIL import Image, ImageOps
from scipy import linalg, ndimage


def each_channel(fn, x):
    if x.ndim == 2:
        return fn(x)
    return np.stack([fn(x[..., c]) for c in range(x.shape[2])], axis=-1)


def pad(x, sides, mode="constant", **constant):
    return each_channel(lambda plane: np.pad(plane, sides, mode, **constant), x)


def resize(x, size, method=Image.Resampling.BILINEAR):
    def resized(plane):
        return np.float64(Image.fromarray(np.float32(plane)).resize(size[::-1], method))

    return each_channel(resized, x)


def sample(x, places, fill=0, mode="grid-constant"):
    """Bilinear, at `places` (2, H, W) in pixels from the top left corner."""
    return each_channel(lambda p: ndimage.map_coordinates(p, places - 0.5, None, 1, mode, fill), x)


def project(x, matrix, **border):
    """Moves the picture by a 3x3 matrix on (y, x, 1), in pixels from the top left corner."""
    y, across = np.indices(x.shape[:2]) + 0.5
    places = np.tensordot(np.linalg.inv(matrix), [y, across, np.ones_like(y)], 1)
    return sample(x, places[:2] / places[2:], **border)


def affine(x, degrees=0, offset=(0, 0), scale=1, shear=(0, 0), **border):
    frame, angle = np.array(x.shape[:2]), np.radians(degrees)
    slope_y, slope_x = np.tan(np.radians(shear))
    turn = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    matrix = np.eye(3)
    matrix[:2, :2] = scale * turn @ [[1, -slope_y], [0, 1]] @ [[1, 0], [-slope_x, 1]]
    matrix[:2, 2] = frame * (0.5 + np.array(offset)) - matrix[:2, :2] @ frame / 2
    return project(x, matrix, **border)


def perspective(x, corners):
    frame, equations = np.array(x.shape[:2]), []
    for old, new in zip([[0, 0], [0, 1], [1, 1], [1, 0]] * frame, corners * frame, strict=True):
        point = np.array([*old, 1])
        equations += [[*point, 0, 0, 0, *-new[0] * point], [0, 0, 0, *point, *-new[1] * point]]
    return project(x, linalg.null_space(equations).reshape(3, 3))


def elastic(x, displacement):
    return sample(x, np.indices(x.shape[:2]) + 0.5 + np.moveaxis(displacement, 2, 0))


def contrast(x, factor):
    mean = x.mean((0, 1))
    return (x - mean) * factor + mean


def standardize(x):
    return (x - x.mean()) / max(x.std(), x.size**-0.5)


def rgb(x):
    return np.broadcast_to(np.atleast_3d(x), (*x.shape[:2], 3))


def to_hsv(x):
    return np.apply_along_axis(lambda pixel: colorsys.rgb_to_hsv(*pixel), 2, rgb(x))


def to_rgb(x):
    return np.apply_along_axis(lambda pixel: colorsys.hsv_to_rgb(*pixel), 2, x)


def in_hsv(x, turn=0, factor=1):
    if x.shape[2:] != (3,):
        return x
    hue, saturation, value = np.moveaxis(to_hsv(x), 2, 0)
    return to_rgb(np.dstack([(hue + turn) % 1, np.minimum(saturation * factor, 1), value]))


def grey(x, red=0.2989):
    return x @ [[red], [0.587], [0.114]] if x.shape[2:] == (3,) else x


def jitter(x, brightness=1, contrast=1, saturation=1, hue=0):
    x = x * brightness
    x = x + (x - grey(x, 0.299).mean()) * (contrast - 1)
    return in_hsv(x + (x - grey(x, 0.299)) * (saturation - 1), hue)


def blur(x, sigma, radius):
    return ndimage.gaussian_filter(x, sigma, mode="mirror", radius=radius, axes=(0, 1))


def sharpness(x, factor):
    kernel = np.array([[1, 1, 1], [1, 5, 1], [1, 1, 1]]) / 13
    smooth = x.copy()
    smooth[1:-1, 1:-1] = each_channel(lambda p: ndimage.convolve(p, kernel), x)[1:-1, 1:-1]
    return smooth + (x - smooth) * factor


def autocontrast(x, white):
    return each_channel(lambda p: (p - p.min()) / np.ptp(p) * white if np.ptp(p) else p, x)


def in_pillow(fn, x, white):
    levels = np.uint8(np.round(x / white * 255))
    return each_channel(lambda p: np.float64(fn(Image.fromarray(p))), levels) / 255 * white


def posterize(x, bits, white):
    return in_pillow(lambda image: ImageOps.posterize(image, bits), x, white)


def equalize(x, white):
    return in_pillow(ImageOps.equalize, x, white)


def solarize(x, threshold, white):
    return np.where(x >= threshold * white, white - x, x)


def covered(x, top, left, bottom, right, value):
    x = x.copy()
    x[max(top, 0) : bottom, max(left, 0) : right] = value
    return x


def imagenet(x):
    return (rgb(x) - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]


def cifar(x):
    return (rgb(x) - [0.4914, 0.4822, 0.4465]) / [0.2470, 0.2435, 0.2616]
