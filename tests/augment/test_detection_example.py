import pathlib
import runpy

import numpy as np
import pytest
from PIL import Image

import jaxdata as jd

pytestmark = pytest.mark.slow

EXAMPLE = runpy.run_path(str(pathlib.Path(__file__).parents[2] / "examples" / "detection.py"))


def test_boxes_cover_the_bright_pixels_of_a_yolo_folder(tmp_path, capsys, monkeypatch):
    for name in ("images", "labels"):
        (tmp_path / name).mkdir()
    for number in range(6):
        image = np.full((200, 300, 3), 40, np.uint8)
        if number:  # The first has no objects, and no file.
            image[50:150, 30 * number : 30 * number + 90] = 255
            (tmp_path / f"labels/{number}.txt").write_text(f"0 {0.1 * number + 0.15} .5 .3 .5")
        Image.fromarray(image).save(tmp_path / f"images/{number}.png")
    shown, show = [], jd.show_examples
    monkeypatch.setattr(jd, "show_examples", lambda *a, **k: shown.append(a[0]) or show(*a, **k))
    EXAMPLE["main"]([str(tmp_path), "--out", str(tmp_path / "out.png")])
    batch = {name: np.asarray(value) for name, value in shown[0][0].items()}
    assert batch["boxes_valid"].sum() > 3
    for image, boxes, valid in zip(
        *(batch[k] for k in ("image", "boxes", "boxes_valid")), strict=True
    ):
        for top, left, bottom, right in np.int32(boxes[valid] * 192):
            assert (image[top + 2 : bottom - 1, left + 2 : right - 1] > 140).all()
    assert f"{batch['boxes_valid'].sum()} boxes on 6 images" in capsys.readouterr().out
    with Image.open(tmp_path / "out.png") as drawn:
        assert drawn.width > 6 * 192
