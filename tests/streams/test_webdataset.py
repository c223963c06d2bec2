import gzip
import io
import tarfile

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st

import jaxdata as jd


def archive(files, form=tarfile.PAX_FORMAT):
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w", format=form) as tar:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content or b"")
            member.type = tarfile.DIRTYPE if content is None else tarfile.REGTYPE
            tar.addfile(member, io.BytesIO(content or b""))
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
