"""What the rows share: a store, a folder, and new processes."""

import concurrent.futures
import contextlib
import json
import os
import pathlib
import subprocess
import sys
import tempfile

from benchmarks.stores import server, shards
from benchmarks.stores.proxy import Proxy

_ROOT = pathlib.Path(__file__).parents[2]
_LONGEST_SECONDS = 240
_OFFLINE = {
    "no_proxy": "*",
    "AWS_EC2_METADATA_DISABLED": "true",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
}


class Failed(Exception):
    """A measurement gave no result, or a wrong one."""


class Lab:
    def __init__(self, store, folder, delay, scale, photos):
        self.store, self.folder, self.delay = store, pathlib.Path(folder), delay
        self.scale, self.photos = scale, photos

    def scaled(self, records):
        return max(round(records * self.scale), 8)

    def proxy(self, **faults):
        return Proxy(self.store.url, delay=self.delay, **faults)

    def upload(self, name, files):
        """Returns the pattern of the files."""
        self.store.put({f"bucket/{name}/{base}": content for base, content in files.items()})
        return f"s3://bucket/{name}/*.{_suffix(next(iter(files)))}"

    def write(self, name, files):
        """As `upload`, on the local disk."""
        (self.folder / name).mkdir()
        for base, content in files.items():
            (self.folder / name / base).write_bytes(content)
        return f"{self.folder}/{name}/*.{_suffix(next(iter(files)))}"

    def prepare(self, pattern):
        """Writes indexes beside the data, as another machine would have."""
        arguments = source(pattern, self.store)
        recipe = [{arguments.pop("reader"): arguments}]
        with tempfile.NamedTemporaryFile("w", suffix=".yaml") as config:
            json.dump({"datasets": {"train": recipe}}, config)
            config.flush()
            self.run("jaxdata", "--debug", "prepare", config.name, "--indexes")

    def hosts(self, count, tasks, cache=None):
        """For each host, the result of each task: a function of host.py, and its keywords."""
        (port,) = server.free_ports(1)

        def host(number):
            argument = json.dumps([tasks, port, count, number])
            return json.loads(self.run("benchmarks.stores.host", argument, cache=cache))

        return together(host, range(count))

    def host(self, task, cache=None, **arguments):
        return self.hosts(1, [(task, arguments)], cache)[0][0]

    def run(self, module, *arguments, cache=None):
        """The last line that it prints."""
        with contextlib.ExitStack() as stack:
            cache = cache or stack.enter_context(tempfile.TemporaryDirectory(dir=self.folder))
            folders = {"JAXDATA_CACHE_DIR": f"{cache}/jaxdata", "HF_HOME": f"{cache}/hf"}
            try:
                done = subprocess.run(
                    [sys.executable, "-m", module, *arguments],
                    cwd=_ROOT,
                    env=os.environ | _OFFLINE | folders,
                    capture_output=True,
                    text=True,
                    timeout=_LONGEST_SECONDS,
                )
            except subprocess.TimeoutExpired:
                raise Failed(f"{module} took over {_LONGEST_SECONDS} s") from None
        if done.returncode:
            raise Failed(f"{module} ended with:\n{done.stderr[-3000:]}")
        return done.stdout.rstrip().rpartition("\n")[2]


def _suffix(name):
    return name.rpartition("/")[2].partition(".")[2]


def source(pattern, through=None, **arguments):
    """What a host needs to read the files, through a proxy or from the server itself."""
    if through:
        arguments["storage_options"] = server.storage_options(through.url)
    return {"reader": shards.FORMATS[_suffix(pattern)][1], "pattern": pattern, **arguments}


def together(function, items):
    with concurrent.futures.ThreadPoolExecutor(len(items)) as threads:
        return list(threads.map(function, items))
