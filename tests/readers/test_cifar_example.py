import pathlib
import runpy
import subprocess
import sys

import numpy as np
import pytest
import reader_files as files

pytest.importorskip("matplotlib")
SCRIPT = pathlib.Path(__file__).parents[2] / "examples" / "cifar_records.py"


@pytest.fixture
def records(tmp_path):
    """Each image is dark but for the channel `label % 3`, so that labels can be checked."""
    images, labels, _, _ = files.cifar(64)
    planes = images.transpose(0, 3, 1, 2) // 4
    planes[np.arange(64), labels % 3] += 128
    rows = np.column_stack([labels.astype(np.uint8), planes.reshape(64, -1)])
    return str(files.save(tmp_path / "data_batch_1.bin", rows.tobytes())), labels


@pytest.mark.slow
def test_both_ways_give_the_same_distorted_batches(records):
    make = runpy.run_path(str(SCRIPT))["make_dataset"]
    batch, by_hand = (next(iter(make([records[0]], way))) for way in (False, True))
    images, labels = np.asarray(batch["image"]), np.asarray(batch["label"])
    np.testing.assert_allclose(images, by_hand["image"], atol=1e-4, strict=True)
    np.testing.assert_array_equal(labels, by_hand["label"], strict=True)
    assert images.shape == (128, 24, 24, 3)
    np.testing.assert_allclose(images.mean((1, 2, 3)), 0, atol=1e-3)
    np.testing.assert_allclose(images.std((1, 2, 3)), 1, atol=1e-3)
    np.testing.assert_array_equal(images.mean((1, 2)).argmax(1), labels % 3)
    assert sorted(labels[:64]) == sorted(records[1]) != labels[:64].tolist()
    assert len(np.unique(images.reshape(128, -1), axis=0)) == 128


@pytest.mark.slow
def test_the_script_plots_and_leaves_its_endless_loop(records, tmp_path):
    command = [sys.executable, SCRIPT, records[0], "--plot", tmp_path / "out.png"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "Traceback" not in done.stderr
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")
