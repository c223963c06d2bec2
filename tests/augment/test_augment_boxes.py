"""Converters between forms of boxes."""

import jax
import numpy as np
import pytest

from jaxdata import augment

OURS = np.float32([[0.1, 0.2, 0.5, 0.9], [0, 0, 1, 1]])
SIZE = (100, 200)
FORMS = {
    "coco": ([[40, 10, 140, 40], [0, 0, 200, 100]], [SIZE]),
    "voc": ([[40, 10, 180, 50], [0, 0, 200, 100]], [SIZE]),
    "yolo": ([[0.55, 0.3, 0.7, 0.4], [0.5, 0.5, 1, 1]], []),
}


def converters(form):
    return getattr(augment, f"boxes_from_{form}"), getattr(augment, f"boxes_to_{form}")


@pytest.mark.parametrize("form", FORMS)
def test_both_ways_on_the_host_and_under_jit(form):
    (read, write), (theirs, size) = converters(form), FORMS[form]
    for convert, given, expected in ((read, theirs, OURS), (write, OURS, theirs)):
        on_host = convert(given, *size)
        assert (type(on_host), on_host.dtype) == (np.ndarray, np.float32)
        np.testing.assert_allclose(on_host, expected, rtol=1e-6)
        np.testing.assert_allclose(
            jax.jit(convert)(np.array([given]), *size)[0], expected, rtol=1e-6
        )
        assert convert([], *size).shape == (0, 4)


def test_the_size_may_be_the_images_shape():
    np.testing.assert_allclose(augment.boxes_from_voc(FORMS["voc"][0], (*SIZE, 3)), OURS)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: augment.boxes_from_yolo([[7, 0.5, 0.5, 0.1, 0.1]]), r"\(N, 4\).*class"),
        (lambda: augment.boxes_from_yolo([[50, 50, 10, 10]]), "pixels"),
        (lambda: augment.boxes_to_coco([[10, 10, 50, 50]], SIZE), "pixels"),
        (lambda: augment.boxes_from_voc([[100, 50, 10, 10]], SIZE), "another form"),
        (lambda: augment.boxes_from_coco([[1, 1, 5, 5]], 100), r"\(height, width\)"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
