import gzip
import io
import random
import tarfile
import zipfile

import fsspec
import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st

import jaxdata as jd
from jaxdata._sources.formats import tar
from jaxdata._storage import limits


def archive(files, form=tarfile.PAX_FORMAT):
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w", format=form) as out:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content or b"")
            member.type = tarfile.DIRTYPE if content is None else tarfile.REGTYPE
            out.addfile(member, io.BytesIO(content or b""))
    return data.getvalue()


def samples(*numbers):
    pairs = [{f"{n}.jpg": bytes([n]) * 600, f"{n}.cls": b"%d\n" % n} for n in numbers]
    return {name: content for pair in pairs for name, content in pair.items()}


def labels(ds):
    return [int(sample["cls"]) for sample in ds.as_numpy_iterator()]


@pytest.fixture(params=[bytes, gzip.compress], ids=["plain", "gzip"])
def save(request, tmp_path):
    def save(data, name="a.tar"):
        (tmp_path / name).write_bytes(request.param(data))
        return tmp_path / name

    return save


@pytest.mark.parametrize("form", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT, tarfile.USTAR_FORMAT])
def test_files_become_fields(save, form):
    key, array = "fold.er/" * 14 + "é", io.BytesIO()
    np.save(array, np.arange(6, dtype=">i2").reshape(2, 3).T)
    files = {
        "JPG": b"\xff\0",
        "seg.png": b"",
        "cls": b"7",
        "txt": "é".encode(),
        "npy": array.getvalue(),
    }
    litter = {"./": None, "README": b"", "./._a.jpg": b"", "__MACOSX/a.jpg": b"", ".DS_Store": b""}
    path = save(
        archive(litter | {f"./{key}.{suffix}": data for suffix, data in files.items()}, form)
    )
    [sample] = jd.read_webdataset(path)
    assert sample.pop("npy").tolist() == [[0, 3], [1, 4], [2, 5]]
    assert sample == {"__key__": key, "jpg": b"\xff\0", "seg.png": b"", "cls": 7, "txt": "é"}
    assert list(jd.read_webdataset(path, columns=["cls"], parse=False)) == [
        {"__key__": key, "cls": b"7"}
    ]


def test_shards_are_joined_and_resume_anywhere(save, tmp_path):
    save(archive(samples(0, 1)) + archive(samples(2)), "s-09.tar")
    save(archive({}), "s-10.tar")
    save(archive(samples(3, 4)), "s-11.tar")
    ds = jd.read_webdataset(f"{tmp_path}/s-{{09..11}}.tar").shuffle(2, seed=0)
    order, iterator = [int(sample["cls"]) for sample in ds.iterator()], ds.iterator()
    assert sorted(order) == labels(jd.read_webdataset(tmp_path)) == [0, 1, 2, 3, 4]
    for position in range(6):
        resumed = iter(ds)
        resumed.set_state(iterator.get_state())
        assert [int(sample["cls"]) for sample in resumed] == order[position:]
        next(iterator, None)


def test_a_plain_tar_is_indexed_whatever_its_order(tmp_path):
    files = dict(sorted(samples(0, 1, 2).items(), key=lambda item: item[0][::-1]))
    (tmp_path / "a.tar").write_bytes(archive(files))
    ds = jd.read_webdataset(tmp_path / "a.tar")
    assert (len(ds), ds[2]["jpg"], ds[2]["cls"]) == (3, b"\2" * 600, 2)
    (tmp_path / "a.tgz").write_bytes(gzip.compress(archive(files)))
    with pytest.raises(ValueError, match="sort=name"):
        list(jd.read_webdataset(tmp_path / "a.tgz"))


def test_samples_that_differ_name_the_fix(save):
    path = save(archive({"9.png": b"p", "9.cls": b"9"} | samples(0, 1)))
    with pytest.raises(ValueError, match=f"sample '9' of {path}.*png.*columns="):
        list(jd.read_webdataset(path))
    assert [s["jpg"][:1] for s in jd.read_webdataset(path, columns=["jpg;png"])] == [
        b"p",
        b"\0",
        b"\1",
    ]
    with pytest.raises(ValueError, match=r"sample '1' .*\.cls cannot be parsed"):
        list(jd.read_webdataset(save(archive({"0.cls": b"0", "1.cls": b"cat"}))))


SOUND = archive(samples(0, 1, 2))
SAMPLE_BYTES = 5 * 512


@pytest.mark.parametrize(
    "size", [0, 100, 512, 1024, SAMPLE_BYTES, 2 * SAMPLE_BYTES + 1536, 3 * SAMPLE_BYTES]
)
def test_a_cut_tar_is_never_a_shorter_one(save, size):
    path = save(SOUND[:size])
    with pytest.raises(ValueError, match=f"{path} is cut short.* offset"):
        list(jd.read_webdataset(path))


def test_what_precedes_a_cut_can_be_kept(tmp_path):
    cut = SOUND[: 2 * SAMPLE_BYTES + 700]
    (tmp_path / "a.tar").write_bytes(cut)
    (tmp_path / "a.tgz").write_bytes(gzip.compress(cut))
    with pytest.warns(UserWarning, match="cut short"):
        assert labels(jd.read_webdataset(tmp_path / "a.tar", skip_bad=True)) == [0, 1]
    with pytest.warns(UserWarning, match="cut short"):
        assert labels(jd.read_webdataset([tmp_path / "a.tgz"] * 2).ignore_errors()) == [0, 1, 0, 1]


@hypothesis.settings(derandomize=True, deadline=None, max_examples=40, database=None)
@hypothesis.given(
    st.integers(0, 2), st.sampled_from([0, 1536]), st.integers(0, 511), st.integers(1, 255)
)
def test_a_damaged_header_gives_the_right_data_or_an_error(
    tmp_path_factory, sample, file, at, bits
):
    data, path = bytearray(SOUND), tmp_path_factory.mktemp("tar") / "a.tar"
    data[sample * SAMPLE_BYTES + file + at] ^= bits
    path.write_bytes(data)
    try:
        found = labels(jd.read_webdataset(path))
    except ValueError as error:
        found = str(error)
    assert found == [0, 1, 2] or str(path) in found


def test_no_cut_before_the_end_marker_passes(tmp_path):
    data = archive({"long/" * 30 + "a.cls": b"1", "b.cls": b"2", "c.txt": None})
    end = len(data.rstrip(b"\0")) // 512 * 512 + 1024  # Past the first block of zeros.
    for size in range(0, len(data), 128):
        (tmp_path / "a.tar").write_bytes(data[:size])
        if size >= end:
            assert labels(jd.read_webdataset(tmp_path / "a.tar")) == [1, 2]
            continue
        with pytest.raises(ValueError, match="is cut short"):
            jd.read_webdataset(tmp_path / "a.tar")


def test_a_huge_range_in_braces_stops_at_the_first_absent_shard(save, tmp_path):
    save(archive(samples(0)), "s-0.tar")
    assert labels(jd.read_webdataset(f"{tmp_path}/s-{{0..0}}.tar")) == [0]
    with pytest.raises(FileNotFoundError, match=r"s-1\.tar"):
        jd.read_webdataset(f"{tmp_path}/s-{{0..{10**12}}}.tar")
    with pytest.raises(ValueError, match="must rise"):
        jd.read_webdataset(f"{tmp_path}/s-{{1..0}}.tar")


def with_link(files, name, kind):
    link = tarfile.TarInfo(name)
    link.type, link.linkname = kind, "0.jpg"
    data = archive(files).rstrip(b"\0")
    return data + bytes(-len(data) % 512) + link.tobuf() + bytes(1024)


def test_links(save):
    assert labels(jd.read_webdataset(save(with_link(samples(0), "last.jpg", tarfile.SYMTYPE)))) == [
        0
    ]
    # A hard link stands for a file that tar met twice, so to pass over it would lose a sample.
    path = save(with_link(samples(0, 1) | {"2.cls": b"2"}, "2.jpg", tarfile.LNKTYPE))
    with pytest.raises(ValueError, match=r"sample '2' .* is a link.*hard-dereference"):
        labels(jd.read_webdataset(path))
    assert labels(jd.read_webdataset(path, columns=["cls"])) == [0, 1, 2]


def test_compressed_files_in_a_tar(save, monkeypatch):
    packed = {"cls.gz": b"7", "txt.gz": "é".encode(), "bin.gz": bytes(9000)}
    path = save(archive({f"a.{name}": gzip.compress(data) for name, data in packed.items()}))
    [sample] = jd.read_webdataset(path)
    assert sample == {"__key__": "a", "cls.gz": 7, "txt.gz": "é", "bin.gz": bytes(9000)}
    [sample] = jd.read_webdataset(path, parse=False)
    assert gzip.decompress(sample["cls.gz"]) == b"7"
    with pytest.raises(ValueError, match=r"\.txt\.gz cannot be parsed"):
        jd.read_webdataset(save(archive({"a.txt.gz": gzip.compress(b"abc")[:-3]})))
    monkeypatch.setattr(limits, "FREE_EXPANSION_BYTES", 1 << 16)
    with pytest.raises(ValueError, match=r"its \.gz would grow"):
        jd.read_webdataset(save(archive({"a.gz": gzip.compress(bytes(1 << 20))})))


def test_lists_joined_by_colons(save, tmp_path):
    for n in range(3):
        save(archive(samples(n)), f"s{n}.tar")
    assert labels(jd.read_webdataset(f"{tmp_path}/s2.tar::{tmp_path}/s{{0..1}}.tar")) == [2, 0, 1]
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as both:
        both.write(tmp_path / "s1.tar", "s1.tar")
    assert labels(jd.read_webdataset(f"zip://s1.tar::{tmp_path}/all.zip")) == [1]
    for n in range(2):
        fsspec.filesystem("memory").pipe(f"/colons/{n}.tar", archive(samples(n)))
    assert labels(jd.read_webdataset("memory://colons/1.tar::memory://colons/0.tar")) == [1, 0]


@pytest.mark.parametrize("seed", range(6))
def test_headers_are_read_as_tarfile_reads_them(tmp_path, seed):
    rng, form = random.Random(seed), seed % 3
    with tarfile.open(tmp_path / "a", "w", format=form, pax_headers={"comment": "x"}) as out:
        for _ in range(40):
            folders = [
                "".join(rng.choices("aé =\n\udcff", k=9))
                for _ in range(rng.randrange(1, 9 + 9 * form))
            ]
            member = tarfile.TarInfo("/".join(folders))
            member.type = rng.choice(
                [tarfile.REGTYPE, tarfile.REGTYPE, tarfile.DIRTYPE, tarfile.SYMTYPE]
            )
            member.size = rng.choice([0, 511, 512, 513]) * member.isreg()
            if form:
                member.mtime, member.uid, member.linkname = 1.5, 8**8, "x" * rng.choice([0, 200])
            out.addfile(member, io.BytesIO(rng.randbytes(member.size)))
    with tarfile.open(tmp_path / "a", encoding="utf-8") as made:
        expected = [(x.name, made.extractfile(x).read()) for x in made if x.isreg()]
    found = [(name, read()) for name, _, read in tar.regular_files(str(tmp_path / "a"), None)]
    assert found == expected
