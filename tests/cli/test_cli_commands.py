import os
import pathlib
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

import jaxdata as jd

COMMAND = [sys.executable, "-m", "jaxdata"]


def test_help_and_version_import_nothing_heavy():
    program = """
import sys
from jaxdata._cli.main import main
for words in [["--help"], ["--version"], *([name, "--help"] for name in main.commands)]:
    main(words, standalone_mode=False)
print(sorted({"jax", "numpy", "yaml", "ray"} & set(sys.modules)))
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert f"jaxdata {jd.__version__}\n" in result.stdout, result.stderr
    assert result.stdout.endswith("[]\n")


def test_run_with_no_config_is_the_quickstart(cli):
    report = cli("run", "batch_size=1000", "--json")
    assert (report["batches"], report["examples"]) == (5, 5000)
    image = report["fields"]["image"]
    assert (image["shape"], image["dtype"]) == ([1000, 28, 28, 1], "float32")
    assert (len(image["devices"]), image["shard_shape"][0]) == (8, 125)


def test_run_ends_by_itself(cli, config, monkeypatch):
    monkeypatch.setattr("jaxdata._cli.main.DEFAULT_SECONDS", 0.05)
    name = config("range: 10", "shuffle", "repeat", "batch: 4")
    assert "int32[4]  on cpu:0" in cli("run", name)
    assert cli("run", name, "--epochs", 2, "--json")["batches"] > 1
    assert cli("run", name, "--steps", 1, "--json")["examples_per_second"] is None
    assert cli("run", name, "~train.repeat", "--epochs", 2, "--json")["examples"] == 20
    assert cli("run", name, "~train.repeat", "--steps", 7, "--json")["batches"] == 7
    cli("run", name, "--steps", 1, "--save-config", "saved.yaml")
    assert "seed:" in pathlib.Path("saved.yaml").read_text()


def test_exit_codes_and_messages(cli, config):
    assert cli("run", config("range: 3", "bacth: 2"), code=2) == (
        "Error: c.yaml:4: There is no verb 'bacth'. Did you mean 'batch'?\n"
    )
    assert "Cannot read the config" in cli("run", "absent.yaml", code=2)
    assert "Did you mean 'test'" in cli("run", "-d", "tset", code=2)
    assert "does not exist" in cli("run", config("read_csv: absent.csv"), code=1)
    assert "no elements" in cli("run", config("range: 3", "batch: 4"), "train.range=0", code=1)
    own = "def f(x):\n    return {0: 1, 4: 1}[int(x)]"
    name = config("range: 5", "map: {fn: own.f, host: true}", own=own)
    text = cli("run", name, code=1)
    assert "KeyError: 1" in text
    assert "own.py:2" in text
    with pytest.raises(KeyError):
        cli("--debug", "run", name)


def test_an_op_after_a_host_map_is_blamed_by_its_line(cli, config, pets):
    steps = "map: {fn: decode_image, host: true}", "random_map: [random_crop: [9, 9]]"
    name = config("read_image_folder: {path: pets, decode: no}", *steps)
    assert cli("run", name, code=2).startswith("Error: c.yaml:5: random_crop")


@pytest.mark.parametrize("decode", [True, False])
def test_inspect_counts_the_stored_examples(cli, config, pets, decode):
    steps = ["map: {fn: decode_image, host: true}"] * (not decode) + ["map: invert", "repeat"]
    name = config(f"read_image_folder: {{path: pets, decode: {decode}}}", *steps, "batch: 5")
    report = cli("inspect", name, "--stats", "--json")["datasets"]["train"]
    assert (report["endless"], report["class_names"]) == (True, ["cat", "dog"])
    assert any("map(invert)" in line and "on the device" in line for line in report["plan"])
    assert report["stats"]["class_counts"] == {"cat": 4, "dog": 8}
    reds = np.arange(12) * 20 / 255
    assert report["stats"]["fields"]["image"]["mean"] == pytest.approx([reds.mean(), 0, 1])
    assert report["stats"]["fields"]["image"]["std"] == pytest.approx([reds.std(), 0, 0])


def test_inspect_a_table_with_gaps_and_large_values(cli, config):
    pathlib.Path("t.csv").write_text("a,b,label\n1e12,1,x\n1000000000002,,y\n1000000000004,3,x\n")
    stats = cli("inspect", config("read_csv: t.csv"), "--stats", "--json")["datasets"]["train"]
    fields = stats["stats"]["fields"]
    assert fields["a"]["std"] == pytest.approx([(8 / 3) ** 0.5])
    assert (fields["b"]["mean"], fields["b"]["not_finite"]) == ([2], 1)
    assert stats["stats"]["class_counts"] == {"x": 2, "y": 1}


def test_inspect_takes_a_name(cli):
    text = cli("inspect", "fashion_mnist_sample", "--stats", "-d", "test")
    assert "test: 1,000 elements" in text
    assert "Ankle boot   100" in text
    splits = cli("inspect", "cifar10", "--mock", "--json")["datasets"]
    assert splits["test"]["fields"]["image"] == {"shape": [32, 32, 3], "dtype": "uint8"}


def test_names_cannot_drive_the_terminal(cli, config, pets):
    (pets / "cat").rename(pets / "\x1b[2J\nc")
    (pets / "dog" / "\x1b]0;x\x07.png").write_bytes(b"")
    name = config("read_image_folder: {path: pets, size: [4, 4], skip_bad: true}")
    text = cli("check", name)
    assert "\x1b" not in text
    assert r"\x1b]0;x\x07.png" in text
    with pytest.warns(UserWarning, match="damaged"):
        assert "<table" in jd.from_config(name)["train"]._repr_html_()


def test_prepare_builds_caches_and_needs_no_devices(cli, config):
    # A start makes the first few elements again, to check them.
    own = "def f(x):\n    if x == 99:\n        open('calls', 'w').close()\n    return x"
    steps = "map: {fn: own.f, host: true}", "cache: store", "cache", "batch: 4"
    name = config("range: 100", *steps, "prefetch_to_device: {}", own=own)
    caches = cli("prepare", name, "mesh={data: 64}", "--json")["datasets"]["train"]["caches"]
    assert caches == [{"path": str(pathlib.Path("store").absolute()), "elements": 100}]
    pathlib.Path("calls").unlink()
    cli("run", name)
    assert not pathlib.Path("calls").exists()


@pytest.mark.parametrize("decode", [True, False])
def test_check_lists_every_bad_image(cli, config, pets, decode):
    steps = ["shuffle", "map: {fn: decode_image, host: true}"] * (not decode)
    name = config(f"read_image_folder: {{path: pets, decode: {decode}}}", *steps, "batch: 5")
    assert cli("check", name) == "Read 12 records: none bad.\n"
    for file in ("cat/00.png", "dog/07.png", "dog/11.png"):
        (pets / file).write_bytes((pets / file).read_bytes()[:40])
    report = cli("check", name, "--json", code=1)
    assert [os.path.basename(p["where"]) for p in report["problems"]] == [
        "00.png",
        "07.png",
        "11.png",
    ]


def test_check_goes_on_past_a_file_that_its_reader_refuses(cli, config):
    for file, size in [("a.bin", 9), ("b.bin", 8), ("c.bin", 3)]:
        pathlib.Path(file).write_bytes(bytes(size))
    name = config("read_fixed_length_records: {pattern: '*.bin', record_bytes: 4}")
    report = cli("check", name, "--json", code=1)
    assert (report["records"], report["bad"]) == (4, 2)
    assert cli("check", name, "train.0.skip_bad=true", "--json")["bad"] == 0
    assert "No file matches" in cli("check", name, "train.0.pattern=*.no", code=1)


@pytest.mark.slow
def test_check_reads_streams_and_what_follows_them(cli, config):
    own = """
        def numbers():
            yield from range(3000)

        def f(x):
            return 1 // (int(x) % 1000 - 500)
    """
    name = config("from_generator: own.numbers", "map: {fn: own.f, host: true}", own=own)
    assert cli("check", name, code=1).count("ZeroDivisionError") == 3
    assert "ZeroDivisionError" in cli("check", name, "train.0={range: 600}", code=1)
    assert cli("check", name, "~train.map") == "Read 3,000 records: none bad.\n"


PLANTED = """
    import time
    import jax, numpy as np

    class Slow:
        def __len__(self):
            return 4000

        def __getitem__(self, i):
            time.sleep(0.004)
            return np.ones((8, 8), np.float32)

    def stream():
        yield from map(Slow().__getitem__, range(4000))

    def quick():
        return [np.ones((8, 8), np.float32)] * 4000

    def same(x):
        return x

    def wait(x):
        time.sleep(0.02)
        return x

    def heavy(x):
        return jax.lax.fori_loop(0, 20_000, lambda _, y: jax.numpy.sin(y), x)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "host", "device", "bottleneck"),
    [
        ("own.Slow", "same", "same", "read"),
        ("from_generator: own.stream", "same", "same", "read"),
        ("own.quick", "wait", "same", "host_map"),
        ("own.quick", "same", "heavy", "device"),
    ],
)
def test_profile_names_the_planted_stage(cli, config, source, host, device, bottleneck):
    steps = f"map: {{fn: own.{host}, host: true}}", f"map: own.{device}", "batch: 8"
    report = cli("profile", config(source, *steps, own=PLANTED), "--seconds", 0.2, "--json")
    assert report["bottleneck"] == bottleneck, report
    assert report["advice"]


def test_profile_counts_compiles(cli, config):
    name = config("range: 10", "map: jax.numpy:negative", "batch: 4")
    assert "2 compiles" in cli("profile", name, "--seconds", 0.1)


@pytest.mark.slow
def test_a_closed_pipe_ends_quietly():
    reader, writer = os.pipe()
    os.close(reader)
    result = subprocess.run([*COMMAND, "schema"], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (result.returncode, result.stderr) == (141, b"")


@pytest.mark.slow
def test_ctrl_c_ends_quietly(config):
    own = "import time\ndef f(x):\n    if x == 1: print(flush=True); time.sleep(600)\n    return x"
    name = config("range: 5", "map: {fn: own.f, host: true}", own=own)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    # A shell's background jobs ignore SIGINT, and their children would too.
    start = "import signal as s; s.signal(s.SIGINT, s.default_int_handler)"
    program = f"{start}; from jaxdata._cli.main import main; main()"
    with subprocess.Popen([sys.executable, "-c", program, "run", name], **pipes) as process:
        try:
            process.stdout.readline()
            process.send_signal(signal.SIGINT)
            assert (process.communicate(timeout=60)[1], process.returncode) == (b"", 130)
        finally:
            process.kill()


@pytest.mark.parametrize("ds", [jd.Dataset.range(1), jd.Dataset.from_generator(lambda: [0])])
def test_ctrl_c_is_seen_though_it_does_not_wake_the_wait_for_a_batch(ds):
    """On a busy machine it can land just before the wait. Here another thread takes it."""
    interrupted, gave_up = threading.Event(), threading.Event()

    def block(x):
        time.sleep(0.1)
        signal.pthread_kill(threading.get_ident(), signal.SIGINT)
        if not interrupted.wait(60):
            gave_up.set()
        return x

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            next(iter(ds.map(block, host=True)))
        assert not gave_up.is_set()
    finally:
        interrupted.set()
        signal.signal(signal.SIGINT, handler)
