import pathlib
import re
import subprocess
import sys

import jax.numpy as jnp
import orbax.checkpoint as ocp
import pytest
from orbax.checkpoint.experimental import v1

import jaxdata as jd


def batches(count=40):
    return iter(jd.Dataset.range(count).shuffle().batch(4))


def rest(it):
    return [batch.tolist() for batch in it]


def test_the_iterator_is_saved_with_the_model_as_it_was_at_the_call(tmp_path):
    it, again = batches(), batches()
    model = {"weights": next(it)}
    saving = v1.save_checkpointables_async(tmp_path / "1", {"model": model, "batches": it})
    expected = rest(it)
    saving.result()
    loaded = v1.load_checkpointables(tmp_path / "1", {"model": model, "batches": again})
    assert loaded["batches"] is again
    assert loaded["model"]["weights"].tolist() == model["weights"].tolist()
    assert rest(again) == expected
    assert len(expected) == 9


def test_a_checkpoint_manager_keeps_the_state_as_json(tmp_path):
    it, again = batches(), batches()
    next(it)
    with ocp.CheckpointManager(tmp_path) as manager:
        model = ocp.args.StandardSave({"weights": jnp.ones(2)})
        manager.save(
            1, args=ocp.args.Composite(model=model, data=ocp.args.JsonSave(it.get_state()))
        )
        manager.wait_until_finished()
        again.set_state(
            manager.restore(1, args=ocp.args.Composite(data=ocp.args.JsonRestore())).data
        )
    assert rest(again) == rest(it)


def test_a_checkpoint_that_does_not_fit_is_refused(tmp_path):
    v1.save_checkpointables(tmp_path / "1", {"batches": batches()})
    other = batches(44)
    with pytest.raises(ValueError, match=r"40 records.*44 records"):
        v1.load_checkpointables(tmp_path / "1", {"batches": other})
    file = tmp_path / "1" / "batches" / "process_0_of_1.json"
    file.write_text(file.read_text()[:-9])
    with pytest.raises(ValueError, match=r"process_0_of_1\.json is damaged"):
        v1.load_checkpointables(tmp_path / "1", {"batches": other})
    file.unlink()
    with pytest.raises(FileNotFoundError, match="holds no state"):
        v1.load_checkpointables(tmp_path / "1", {"batches": other})
    assert len(rest(other)) == 11


@pytest.mark.slow
def test_the_example_survives_being_killed():
    script = pathlib.Path(__file__).parents[2] / "benchmarks" / "kill_and_resume.py"
    command = [sys.executable, script, "--kills=1", "--epochs=5"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert re.search(r"resumed after steps \[[1-9]", result.stdout)
