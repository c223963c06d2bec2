"""A real S3 server, SeaweedFS, that listens on loopback only and asks no other address."""

import contextlib
import json
import os
import pathlib
import shutil
import socket
import subprocess
import tempfile
import time

KEY, SECRET = "made-up-key", "made-up-secret"
_PARTS = ("master", "volume", "filer", "s3")
_PORTS = [f"{part}.port{kind}" for part in _PARTS for kind in ("", ".grpc")]


def find_weed():
    """SeaweedFS's program, from $JAXDATA_WEED or the PATH, or None."""
    return shutil.which(os.environ.get("JAXDATA_WEED", "weed"))


def storage_options(url):
    """What s3fs needs to use the server, or a proxy before it, at `url`."""
    region = {"region_name": "us-east-1"}
    return {"endpoint_url": url, "key": KEY, "secret": SECRET, "client_kwargs": region}


class Server:
    """Starts the server with an empty bucket named "bucket". `fs` is a client with no cache.

    Keys under public/ can be read by plain HTTP. Writes wait during its first 15 seconds.
    """

    def __init__(self):
        import s3fs

        weed = find_weed()
        if weed is None:
            raise FileNotFoundError(
                "SeaweedFS was not found. Install conda-forge's `seaweedfs`, and put its `weed` "
                "on the PATH or in $JAXDATA_WEED."
            )
        with contextlib.ExitStack() as stack:
            folder = pathlib.Path(stack.enter_context(tempfile.TemporaryDirectory()))
            ports = dict(zip(_PORTS, free_ports(len(_PORTS)), strict=True))
            for part in _PARTS:  # It has no flag for the place of these sockets.
                left = pathlib.Path(f"/tmp/seaweedfs-{part}-grpc-{ports[part + '.port.grpc']}.sock")
                stack.callback(left.unlink, missing_ok=True)
            log = stack.enter_context(open(folder / "log", "wb"))
            # Our environment is left out, since it can name an address for crash reports.
            environment = {"WEED_MASTER_VOLUME_GROWTH_COPY_1": "1"}
            self._process = subprocess.Popen(
                [weed, *_arguments(folder, ports)],
                cwd=folder,
                env=environment,
                stdout=log,
                stderr=log,
            )
            stack.callback(self._process.wait)
            stack.callback(self._process.kill)
            self.url = f"http://127.0.0.1:{ports['s3.port']}"
            self.options = storage_options(self.url)
            self._wait_for(ports["s3.port"], folder / "log")
            self.fs = s3fs.S3FileSystem(
                **self.options, use_listings_cache=False, skip_instance_cache=True
            )
            self.fs.mkdir("bucket")
            self._stack = stack.pop_all()

    def _wait_for(self, port, log):
        deadline = time.monotonic() + 120
        while self._process.poll() is None and time.monotonic() < deadline:
            with (
                contextlib.suppress(ConnectionError),
                socket.create_connection(("127.0.0.1", port)),
            ):
                return
            time.sleep(0.05)
        raise RuntimeError(f"SeaweedFS did not start:\n{log.read_text()[-2000:]}")

    def put(self, files):
        """Stores a dictionary from keys, such as "bucket/a.tar", to bytes."""
        self.fs.pipe(files, batch_size=16)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._stack.close()


def free_ports(count):
    with contextlib.ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in held]


def _arguments(folder, ports):
    identity = {
        "name": "test",
        "credentials": [{"accessKey": KEY, "secretKey": SECRET}],
        "actions": ["Admin", "Read", "List", "Tagging", "Write"],
    }
    anyone = {"name": "anonymous", "actions": ["Read:bucket/public/*"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity, anyone]}))
    flags = ports | {
        "dir": folder,
        "ip": "127.0.0.1",
        "ip.bind": "127.0.0.1",
        "master.telemetry": "false",
        "master.peers": "none",  # It need not wait for an election.
        "filer.localSocket": folder / "filer.sock",
        "s3": "true",
        "s3.config": folder / "s3.json",
        "s3.localSocket": folder / "s3.sock",
        "s3.port.iceberg": 0,
    }
    return ["-logtostderr", "server", *(f"-{name}={value}" for name, value in flags.items())]
