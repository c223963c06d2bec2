"""An error's traceback keeps its frames alive, and must not keep a file open through them."""

import errno
import gzip
import io
import os
import tarfile

import psutil
import pytest

import jaxdata as jd
from jaxdata._storage import content, limits

MANY = 3 << 20


def tar(kind):
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w") as archive:
        member = tarfile.TarInfo("a.txt")
        member.type = kind
        archive.addfile(member)
    return data.getvalue() + bytes(MANY)


CASES = {
    "long line": (lambda: b"a" * MANY, jd.read_text_lines, "over 1,048,576 bytes"),
    "long recoded line": (lambda: ("a" * MANY).encode("utf-16"), jd.read_text_lines, "over 1,0"),
    "wrong encoding": (
        lambda: "é\n".encode() * MANY,
        lambda path: jd.read_text_lines(path, encoding="ascii"),
        "not ascii",
    ),
    "no JSON": (lambda: b"{\n" * MANY, jd.read_json_lines, "line 1 "),
    "link in a tar": (lambda: tar(tarfile.SYMTYPE), jd.read_webdataset, "is a link"),
    "no tar": (lambda: b"a" * MANY, jd.read_webdataset, "tar"),
}


def is_open(path):
    return str(path) in [file.path for file in psutil.Process().open_files()]


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("case", CASES)
def test_a_refused_file_is_closed_while_its_error_is_held(case, pack, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "LINE_BYTES", 1 << 20)
    data, read, message = CASES[case]
    (tmp_path / "a").write_bytes(pack(data()))
    with pytest.raises(ValueError, match=message) as held:
        list(read(tmp_path / "a"))
    assert not is_open(tmp_path / "a"), held


def test_a_file_that_cannot_be_unpacked_is_closed(tmp_path, monkeypatch):
    class Full(io.BytesIO):
        def write(self, _):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(content.tempfile, "TemporaryFile", lambda **_: Full())
    (tmp_path / "a.csv").write_bytes(gzip.compress(b"1\n" * MANY))
    with pytest.raises(OSError, match="Set TMPDIR") as held:
        jd.read_csv(tmp_path / "a.csv")
    assert not is_open(tmp_path / "a.csv"), held
