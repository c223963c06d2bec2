import collections
import concurrent.futures
import functools
import hashlib
import http.server
import logging
import os
import pickle
import random
import shutil
import signal
import socket
import socketserver
import tarfile
import threading
import time

import pytest
import tensorflow_datasets as tfds
import tfds_builders as toys
from tfds_builders import output_of, start_python, wait_until

import jaxdata as jd
from jaxdata._sources import download
from jaxdata._sources.tfds import prepare

LOAD_GATED = """
    import jaxdata as jd, tfds_builders
    print(sorted(jd.load("toy_gated", "all", batch_size=-1)["index"].tolist()))
"""
EVERY_INDEX = [*range(103), *range(1000, 1020)]


def indices(name, **options):
    return sorted(jd.load(name, "all", batch_size=-1, **options)["index"].tolist())


def litter(data_dir):
    return [*data_dir.rglob("*incomplete*"), *data_dir.rglob("*.tmp*"), *data_dir.rglob("jaxdata*")]


@pytest.fixture
def archive(tmp_path):
    """The raw file of `toy_download`, alone in a folder."""
    path = tmp_path / "raw" / "toy.tar.gz"
    path.parent.mkdir()
    with tarfile.open(path, "w:gz") as tar:
        for index in (3, 5, 8):
            (tmp_path / "member").write_text(str(index))
            tar.add(tmp_path / "member", f"{index}.txt")
    return path


@pytest.fixture
def server(archive, monkeypatch):
    """Serves the archive's folder. Gives the list of paths that were asked for, with its `url`."""
    requests = collections.UserList()

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *args):
            requests.append(self.path)

        def end_headers(self):
            if self.path.startswith("/by-number"):
                self.send_header("Content-Disposition", 'attachment; filename="../toy.tar.gz"')
            super().end_headers()

    handler = functools.partial(Handler, directory=archive.parent)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as httpd:
        requests.url = f"http://127.0.0.1:{httpd.server_port}/toy.tar.gz"
        monkeypatch.setenv("TOY_URL", requests.url)
        thread = threading.Thread(target=httpd.serve_forever, args=[0.02])
        thread.start()
        yield requests
        httpd.shutdown()
        thread.join()


@pytest.fixture
def dead_port(monkeypatch):
    """A socket at the download's address that refuses connections until told to `listen`."""
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        monkeypatch.setenv("TOY_URL", f"http://127.0.0.1:{port.getsockname()[1]}/toy.tar.gz")
        yield port


@pytest.fixture
def gate(tmp_path, monkeypatch):
    monkeypatch.setenv("TOY_GATE", str(tmp_path))
    return tmp_path


def test_a_download_is_prepared_once_as_tfrecord(server, data_dir):
    assert indices("toy_download") == indices("toy_download", download=False) == [3, 5, 8]
    assert server == ["/toy.tar.gz"]
    assert list(data_dir.glob("toy_download/1.0.0/*.tfrecord-*"))
    assert not litter(data_dir)


@pytest.mark.usefixtures("server")
def test_more_archives_than_tfds_has_threads(monkeypatch):
    monkeypatch.setattr("multiprocessing.cpu_count", lambda: 1)
    url = os.environ["TOY_URL"]
    monkeypatch.setenv("TOY_URL", " ".join(f"{url}?copy={n}" for n in range(20)))
    assert indices("toy_download") == [3, 5, 8]


@pytest.mark.usefixtures("server")
def test_an_archive_that_only_its_server_names(archive, monkeypatch):
    archive.rename(archive.with_name("by-number"))
    monkeypatch.setenv("TOY_URL", os.environ["TOY_URL"].replace("toy.tar.gz", "by-number"))
    assert indices("toy_download") == [3, 5, 8]


def test_an_address_that_is_not_http(archive, monkeypatch):
    monkeypatch.setenv("TOY_URL", archive.as_uri())
    assert indices("toy_download") == [3, 5, 8]


@pytest.mark.usefixtures("server")
def test_a_page_that_asks_for_a_click(archive, tmp_path):
    page = os.environ["TOY_URL"].replace("toy.tar.gz", "page")
    archive.with_name("page").write_text(os.environ["TOY_URL"])
    file, sha256 = download.download(page, tmp_path, confirm=str.strip)
    assert (file.name, sha256) == (archive.name, hashlib.sha256(archive.read_bytes()).hexdigest())


def test_finished_downloads_outlast_a_failed_one(server, archive, monkeypatch):
    url = os.environ["TOY_URL"]
    monkeypatch.setattr(toys.ToyDownload, "MAX_SIMULTANEOUS_DOWNLOADS", 1)
    monkeypatch.setenv("TOY_URL", f"{url} {url}.2.tgz {url}.3.tgz")
    with pytest.raises(ConnectionError, match=r"404.*\n  toy.tar.gz.2.tgz .*\n  toy.tar.gz.3.tgz "):
        jd.load("toy_download")
    for number in (2, 3):
        archive.with_name(f"{archive.name}.{number}.tgz").hardlink_to(archive)
    assert indices("toy_download") == [3, 5, 8]
    assert server.count("/toy.tar.gz") == 1


def test_a_builder_can_send_its_download_manager_to_beam(monkeypatch):
    def generators(self, dl_manager):
        folder = pickle.loads(pickle.dumps(dl_manager)).download_dir
        return {"train": self._generate_examples([len(folder.name)])}

    monkeypatch.setattr(toys.Toy, "_split_generators", generators)
    assert indices("toy") == [len("downloads")]


@pytest.mark.usefixtures("dead_port")
def test_no_network_names_manual_dir_and_that_advice_works(archive, data_dir):
    with pytest.raises(ConnectionError, match=r"(?s)refused.* manual_dir.* toy\.tar\.gz  from"):
        jd.load("toy_download")
    assert not litter(data_dir)
    assert indices("toy_download", manual_dir=archive.parent) == [3, 5, 8]


def test_a_silent_server_is_given_up_on(dead_port, monkeypatch):
    assert download.ANSWER_SECONDS <= 10
    monkeypatch.setattr(download, "ANSWER_SECONDS", 0.3)
    dead_port.listen()
    with pytest.raises(ConnectionError, match=r"no answer in 0\.3 seconds.* manual_dir"):
        jd.load("toy_download")


def start_answer(port):
    """Accepts a download, and sends the first part of a longer file."""
    port.settimeout(120)
    connection, _ = port.accept()
    connection.recv(65536)
    connection.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 999999\r\n\r\n" + bytes(50_000))
    return connection


def test_a_download_that_breaks_off(dead_port, data_dir):
    dead_port.listen()
    with concurrent.futures.ThreadPoolExecutor() as pool:
        pool.submit(lambda: start_answer(dead_port).close())
        with pytest.raises(ConnectionError, match=r"IncompleteRead.* manual_dir"):
            jd.load("toy_download")
    assert not litter(data_dir)


@pytest.mark.slow
def test_ctrl_c_does_not_wait_for_a_stalled_download(dead_port, data_dir):
    code = """
        import signal, jaxdata as jd, tfds_builders
        from jaxdata._sources import download
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
        download._STALL_SECONDS = None
        try:
            jd.load("toy_download")
        except KeyboardInterrupt:
            print("stopped")
    """
    dead_port.listen()
    with start_python(code) as process, start_answer(dead_port):
        wait_until(lambda: any(data_dir.glob("downloads/jaxdata*/*/toy.tar.gz")))
        process.send_signal(signal.SIGINT)
        assert output_of(process).endswith("stopped")
    assert not litter(data_dir)


@pytest.mark.usefixtures("server")
def test_a_file_that_has_left_the_server(archive):
    archive.unlink()
    with pytest.raises(ConnectionError, match=r"404.* manual_dir"):
        jd.load("toy_download")


@pytest.mark.usefixtures("server")
@pytest.mark.parametrize("manual", [True, False])
def test_a_raw_file_with_the_wrong_checksum(archive, manual, monkeypatch):
    url, whole = os.environ["TOY_URL"], archive.read_bytes()
    listed = tfds.download.checksums.UrlInfo(
        len(whole), hashlib.sha256(whole).hexdigest(), archive.name
    )
    monkeypatch.setattr(toys.ToyDownload, "url_infos", {url: listed})
    options = {"manual_dir": archive.parent} if manual else {}
    archive.write_bytes(whole + b"\0")
    with pytest.raises(ValueError, match=r"toy\.tar\.gz, has wrong checksum.* manual_dir"):
        jd.load("toy_download", **options)
    archive.write_bytes(whole)
    assert indices("toy_download", **options) == [3, 5, 8]


@pytest.mark.usefixtures("dead_port")
def test_a_cut_archive(archive, data_dir):
    archive.write_bytes(archive.read_bytes()[:60])
    with pytest.raises(OSError, match=r"(?s)toy\.tar\.gz.* the archive is whole"):
        jd.load("toy_download", manual_dir=archive.parent)
    assert not litter(data_dir)


def test_files_that_must_be_fetched_by_hand(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"(?s)manual_dir.*Ask the authors for count\.txt"):
        jd.load("toy_manual")
    with pytest.raises(FileNotFoundError, match="Check its spelling"):
        jd.load("toy_manual", manual_dir=tmp_path / "nowhere")
    (tmp_path / "count.txt").write_text("4")
    assert indices("toy_manual", manual_dir=tmp_path) == [0, 1, 2, 3]


@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
def test_a_builder_that_stops_leaves_nothing_behind(error, data_dir, monkeypatch):
    def stop(self, index):
        raise error

    with monkeypatch.context() as patch:
        patch.setattr(toys.Toy, "example", stop)
        with pytest.raises(error):
            jd.load("toy")
    assert not litter(data_dir)
    assert indices("toy") == EVERY_INDEX


@pytest.mark.slow
def test_a_killed_preparation_is_never_served_and_starts_again(gate, data_dir):
    with start_python(LOAD_GATED) as process:
        try:
            wait_until(lambda: any(gate.glob("arrived.*")) or process.poll() is not None)
        finally:
            process.kill()
    assert litter(data_dir)
    with pytest.raises(FileNotFoundError, match="not prepared"):
        jd.load("toy_gated", download=False)
    (gate / "go").touch()
    assert indices("toy_gated") == EVERY_INDEX
    assert not litter(data_dir)


@pytest.mark.slow
def test_processes_and_threads_prepare_once_between_them(gate, monkeypatch):
    waiting = threading.Event()
    monkeypatch.setattr("jaxdata._threads.progress.Bar.update", lambda *_: waiting.set())
    with start_python(LOAD_GATED) as first, concurrent.futures.ThreadPoolExecutor() as pool:
        try:
            wait_until(lambda: any(gate.glob("arrived.*")) or first.poll() is not None)
            others = [pool.submit(indices, "toy_gated") for _ in range(2)]
            assert waiting.wait(60)
        finally:
            (gate / "go").touch()
        assert output_of(first).endswith(str(EVERY_INDEX))
        assert [other.result() for other in others] == [EVERY_INDEX] * 2
    assert len(list(gate.glob("arrived.*"))) == 1


@pytest.mark.usefixtures("server")
def test_preparing_leaves_tfds_logging_and_random_as_they_were(monkeypatch):
    lazy_tf = tfds.core.utils.lazy_imports_utils.tensorflow
    owners = [lazy_tf, tfds.core.DatasetInfo, tfds.core.utils.file_utils]
    before = [dict(vars(owner)) for owner in owners]
    monkeypatch.setattr(logging.root, "handlers", [])
    state = random.getstate()
    jd.load("toy_download")
    assert random.getstate() == state  # Else a seeded program differs on its first run.
    assert [dict(vars(owner)) for owner in owners] == before
    assert not logging.root.handlers  # Else a later logging.basicConfig does nothing.


def test_a_split_too_large_to_shuffle_in_memory(data_dir, monkeypatch):
    in_memory = jd.load("toy", "train", batch_size=-1, data_dir=data_dir / "small")["index"]
    monkeypatch.setattr(tfds.core.shuffle, "MAX_MEM_BUFFER_SIZE", 1000)
    assert jd.load("toy", "train", batch_size=-1)["index"].tolist() == in_memory.tolist()
    assert not litter(data_dir)


def test_a_slow_answer_does_not_stop_the_other_downloads(server, dead_port, archive, monkeypatch):
    monkeypatch.setattr(download, "ANSWER_SECONDS", 1)
    monkeypatch.setattr(toys.ToyDownload, "MAX_SIMULTANEOUS_DOWNLOADS", 1)
    monkeypatch.setenv("TOY_URL", f"{server.url} {os.environ['TOY_URL']}")
    dead_port.listen()
    dead_port.settimeout(120)

    def answer_late():
        with dead_port.accept()[0] as connection:
            connection.recv(65536)
            time.sleep(1.5)
            connection.sendall(b"HTTP/1.0 200 OK\r\n\r\n" + archive.read_bytes())

    with concurrent.futures.ThreadPoolExecutor() as pool:
        pool.submit(answer_late)
        assert indices("toy_download") == [3, 5, 8]


def test_the_page_of_google_drive_is_clicked_through(server, archive, monkeypatch):
    page = server.url.replace("toy.tar.gz", "uc")
    archive.with_name("uc").write_text('<form action="toy.tar.gz"><input name="id" value="7">')
    monkeypatch.setattr(prepare, "_DRIVE", page)
    monkeypatch.setenv("TOY_URL", page)
    assert indices("toy_download") == [3, 5, 8]
    assert server == ["/uc", "/toy.tar.gz?id=7"]


def test_a_download_by_ftp(archive, monkeypatch):
    content = archive.read_bytes()

    class Handler(socketserver.StreamRequestHandler):
        """It lists no folder."""

        def handle(self):
            self.wfile.write(b"220 Ready\r\n")
            for line in self.rfile:
                command, reply = line.split()[0], "200 OK"
                if command == b"PASV":
                    reply = "227 (127,0,0,1,{},{})".format(*divmod(data.getsockname()[1], 256))
                elif command == b"RETR":
                    self.wfile.write(b"150 Sending\r\n")
                    with data.accept()[0] as connection:
                        connection.sendall(content)
                    reply = "226 Done"
                elif command not in (b"USER", b"PASS", b"TYPE", b"CWD"):
                    reply = "502 Not implemented"
                self.wfile.write(f"{reply}\r\n".encode())

    with (
        socket.create_server(("127.0.0.1", 0)) as data,
        socketserver.TCPServer(("127.0.0.1", 0), Handler) as ftp,
    ):
        threading.Thread(target=ftp.handle_request, daemon=True).start()
        monkeypatch.setenv("TOY_URL", f"ftp://127.0.0.1:{ftp.server_address[1]}/cs/toy.tar.gz")
        assert indices("toy_download") == [3, 5, 8]


def test_a_host_that_shares_no_lock_finishes_first(toy_dirs, data_dir, monkeypatch):
    theirs, example = data_dir / "toy" / "incomplete.jaxdata00000000_1.0.0", toys.Toy.example
    shutil.copytree(toy_dirs["tfrecord"] / "toy" / "1.0.0", theirs)

    def finish(self, index):
        if index == 1000:
            theirs.rename(theirs.with_name("1.0.0"))
        return example(self, index)

    monkeypatch.setattr(toys.Toy, "example", finish)
    assert indices("toy") == EVERY_INDEX
    assert not litter(data_dir)
