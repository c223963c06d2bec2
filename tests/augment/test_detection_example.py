import pathlib
import runpy

import numpy as np
import pytest
from PIL import Image

import jaxdata as jd

pytestmark = pytest.mark.slow

EXAMPLE = runpy.run_path(str(pathlib.Path(__file__).parents[2] / "examples" / "detection.py"))


def test_the_boxes_of_made_up_shapes_cover_their_bright_pixels():
    (batch,) = jd.as_numpy(EXAMPLE["pipeline"](EXAMPLE["shapes"](12)))
    assert len(set(batch["boxes_valid"].sum(1))) > 2
    centres = (np.indices((192, 192)).transpose(1, 2, 0) + 0.5) / 192
    for image, boxes, valid in zip(
        *(batch[k] for k in ("image", "boxes", "boxes_valid")), strict=True
    ):
        boxed = np.zeros((192, 192), bool)
        for box in boxes[valid]:
            boxed |= ((centres > box[:2] - 0.01) & (centres < box[2:] + 0.01)).all(-1)
        # No jitter lifts the ground or the fill this far.
        assert not (image.max(-1) > 175)[~boxed].any()
        assert not boxed.any() or image[boxed].mean() > image[~boxed].mean()


def test_it_draws_a_yolo_folder_in_which_one_picture_has_no_labels(tmp_path, capsys):
    for name in ("images", "labels"):
        (tmp_path / name).mkdir()
    for name in "ab":
        Image.new("RGB", (40, 30), "grey").save(tmp_path / "images" / f"{name}.jpg")
    (tmp_path / "labels" / "a.txt").write_text("0 0.5 0.5 0.4 0.4\n")
    EXAMPLE["main"]([str(tmp_path), "--out", str(tmp_path / "out.png")])
    assert "1 boxes on 2 images" in capsys.readouterr().out
    assert (np.asarray(Image.open(tmp_path / "out.png")) == [255, 59, 48]).all(-1).any()
