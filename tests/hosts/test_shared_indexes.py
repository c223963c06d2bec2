"""The processes of a JAX run share out the making of indexes, and none waits for another."""

import json
import os
import socket
import subprocess
import sys

import pytest

PROGRAM = """
import json, os, sys, time
import jax, jaxdata as jd
from jaxdata._sources.formats.record_file import RecordFile

port, rank, folder = sys.argv[1], int(sys.argv[2]), sys.argv[3]
address = f"127.0.0.1:{port}"
jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)
barrier = jax._src.distributed.global_state.client.wait_at_barrier
scans, scan, found = [], RecordFile.scan, {}
RecordFile.scan = lambda file: scans.append(time.sleep(0.1)) or scan(file)

def read(name, cache="cache"):
    scans.clear()
    os.environ["JAXDATA_CACHE_DIR"] = f"{folder}/{cache}{rank}"
    try:
        ds = jd.read_text_lines(f"{folder}/{name}")
        return [ds[i] for i in range(len(ds))], len(scans)
    except ValueError as error:
        return str(error)

jd.read_text_lines(os.__file__)  # Imports what it needs, so that both start together.
barrier("start", 120_000)
found["both"] = read("a")
barrier("both", 120_000)
found["again"] = read("a", "emptied")
found["alone"] = read("b") if rank else None
found["damaged"] = read("c")
barrier("end", 120_000)
print(json.dumps(found))
"""


@pytest.mark.slow
def test_two_processes(tmp_path):
    for name in "abc":
        (tmp_path / name).mkdir()
        for n in range(16):
            (tmp_path / name / f"{n:02}").write_text(f"{name}\n{n}\n")
    (tmp_path / "c" / "03").write_bytes(bytes(3))
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    env = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
    commands = [[sys.executable, "-c", PROGRAM, str(port), rank, tmp_path] for rank in "01"]
    with (
        subprocess.Popen(commands[0], stdout=subprocess.PIPE, env=env) as first,
        subprocess.Popen(commands[1], stdout=subprocess.PIPE, env=env) as second,
    ):
        try:
            zero, one = (json.loads(each.communicate(timeout=300)[0]) for each in (first, second))
        finally:
            first.kill(), second.kill()
    a, b = ([text for n in range(16) for text in (name, str(n))] for name in "ab")
    assert zero["both"][0] == one["both"][0] == a
    assert zero["both"][1] + one["both"][1] == 16
    assert min(zero["both"][1], one["both"][1]) > 0
    assert zero["again"][0] == one["again"][0] == a
    assert one["alone"] == [b, 16]
    assert zero["damaged"] == one["damaged"]
    assert "03 begins with zero bytes" in one["damaged"]
