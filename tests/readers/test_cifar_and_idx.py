import io
import os
import pickle
import shutil
import struct
import tarfile

import numpy as np
import pytest
import reader_files as files
from reader_files import gz, lists, save, whole

import jaxdata as jd
from jaxdata._storage import limits


def _same(ds, images, labels):
    batch = whole(ds)
    np.testing.assert_array_equal(batch["image"], images, strict=True)
    np.testing.assert_array_equal(batch["label"], labels.astype(np.int64), strict=True)


def test_real_cifar(shared):
    ds = jd.read_cifar(shared / "cifar10")
    batch = whole(ds)
    assert batch["label"][:10].tolist() == [6, 9, 9, 4, 1, 1, 2, 7, 8, 3]
    assert batch["image"][0, 0, 0].tolist() == [59, 62, 63]
    assert (len(ds), ds.class_names[6]) == (4000, "frog")
    hundred = jd.read_cifar(shared / "tfds_raw_fakes" / "cifar100", "test")
    assert (len(hundred), hundred.class_names[1]) == (2, "aquarium_fish")


@pytest.mark.slow
def test_real_mnist(shared):
    images = whole(jd.read_idx(shared / "mnist"))["image"]
    assert (images.shape, images.mean()) == ((60000, 28, 28, 1), 33.318421449829934)
    labels = whole(jd.read_idx(shared / "fashion_mnist", "test"))["label"]
    assert np.bincount(labels).tolist() == [1000] * 10


@pytest.mark.parametrize("container", ["folder", "gztar", "tar", "zip", "folder of archive"])
@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.parametrize("classes", [10, 100])
def test_every_form_of_cifar(tmp_path, classes, binary, container):
    stems = ["data_batch_1", "data_batch_2", "test_batch"] if classes == 10 else ["train", "test"]
    made = [files.cifar(3, classes, seed) for seed in range(len(stems))]
    folder, names = tmp_path / "root" / "inner", [f"c{i}" for i in range(classes)]
    for stem, (_, _, records, pickled) in zip(stems, made, strict=True):
        save(folder / (stem + ".bin" * binary), records if binary else pickled)
        save(folder / f"._{stem}.bin", b"litter")
    save(folder / "readme.html", "")
    if binary:
        listed = "batches.meta.txt" if classes == 10 else "fine_label_names.txt"
        save(folder / listed, "\ufeff" + " \r\n".join(names) + "\r\n\r\n")
    else:
        key, listed = (
            (b"label_names", "batches.meta") if classes == 10 else (b"fine_label_names", "meta")
        )
        save(folder / listed, pickle.dumps({key: [name.encode() for name in names]}, 2))
    path = folder.parent
    if container != "folder":
        form = container.replace("folder of archive", "gztar")
        path = shutil.make_archive(tmp_path / "downloads" / "cifar", form, folder.parent)
        path = tmp_path / "downloads" if " " in container else path
    train = jd.read_cifar(path)
    _same(train, *(np.concatenate([part[i] for part in made[:-1]]) for i in (0, 1)))
    _same(jd.read_cifar(path, "test"), *made[-1][:2])
    assert train.class_names == names
    if classes == 100:
        assert whole(train)["coarse_label"].tolist() == (made[0][1] // 5).tolist()


@pytest.mark.parametrize("protocol", range(6))
def test_pickles_of_every_protocol(tmp_path, protocol):
    images, labels, _, pickled = files.cifar(3)
    data = pickle.loads(pickled)[b"data"]
    for batch in [
        {"data": np.asfortranarray(data), "labels": labels},
        {b"data": data, b"labels": list(labels), b"filenames": [b""] * 3},
    ]:
        _same(
            jd.read_cifar(save(tmp_path / "batch", pickle.dumps(batch, protocol))), images, labels
        )


def test_a_pickle_as_python_2_wrote_it(tmp_path):
    images, _, binary, _ = files.cifar(1)
    pickled = (
        b"\x80\x02}q\x01(U\x04datacnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\0\x85U\x01b"
        b"\x87R(K\x01K\x01M\0\x0c\x86cnumpy\ndtype\nU\x02u1K\0K\x01\x87R(K\x03U\x01|NNNJ\xff\xff\xff"
        b"\xffJ\xff\xff\xff\xffK\0tb\x89T\0\x0c\0\0" + binary[1:] + b"tbU\x06labels]K\x07au."
    )
    _same(jd.read_cifar(save(tmp_path / "data_batch_1", pickled)), images, np.array([7]))


def test_no_pickle_runs_code(tmp_path):
    class Acts:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    path = save(tmp_path / "data_batch_1", pickle.dumps({b"data": Acts()}))
    with pytest.raises(ValueError, match=r"data_batch_1 .*would run \w+\.mkdir"):
        jd.read_cifar(path)
    save(tmp_path / "batches.meta", path.read_bytes())
    save(path, files.cifar(1)[3])
    assert jd.read_cifar(tmp_path).class_names[0] == "airplane"
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"\x80\x02}r\xff\xff\xff\x7f.", "larger than the file"),
        (b"\x80\x04\x8e" + struct.pack("<Q", 2**40), "expected 1099511627776 bytes"),
        (pickle.dumps([1]), "holds a list"),
        (pickle.dumps({"data": np.zeros((2, 3072), np.uint8), "labels": [1]}), "one for each"),
        (pickle.dumps({"data": np.zeros((1, 3072)), "labels": [1]}), "float64, not uint8"),
        (pickle.dumps({"data": np.zeros((1, 3072), np.uint8), "labels": [256]}), "not all numbers"),
        (b"", "not a CIFAR file"),
        (b"text, " * 3073, "not a CIFAR file"),
        (b"<html>" * 3073, "a web page"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_files_that_are_not_cifar(tmp_path, data, cause):
    with pytest.raises(ValueError, match=f"batch_2.*{cause}"):
        jd.read_cifar(save(tmp_path / "data_batch_2", data))
    save(tmp_path / "data_batch_1", files.cifar(2)[3])
    with pytest.warns(UserWarning, match="skipped 1 as damaged, and kept 2"):
        jd.read_cifar(tmp_path, skip_bad=True)


@pytest.mark.parametrize("classes", [10, 100])
def test_cut_records_and_impossible_labels(tmp_path, classes):
    images, labels, binary, _ = files.cifar(5, classes)
    width = len(binary) // 5
    cut = save(tmp_path / "cut.bin", binary[:-1])
    with pytest.raises(ValueError, match=f"cut.bin, at offset {4 * width}.*skip_bad"):
        jd.read_cifar(cut)
    wrong = save(tmp_path / "wrong.bin", files.flip(binary, width, 0x80))
    with pytest.raises(ValueError, match=f"wrong.bin, at offset {width}: its .*label is"):
        whole(jd.read_cifar(wrong))
    with pytest.warns(UserWarning, match="skipped 2 "):
        ds = jd.read_cifar([cut, wrong], skip_bad=True)
    kept = [0, 1, 2, 3, 0, 2, 3, 4]
    _same(ds, images[kept], labels[kept])


def test_a_size_that_fits_both_cifars(tmp_path):
    images, labels, binary, _ = files.cifar(3073, 100)
    _same(jd.read_cifar(save(tmp_path / "a.bin", binary)), images, labels)


def test_choosing_among_cifar_files(tmp_path):
    images, labels, binary, pickled = files.cifar(2)
    folder = tmp_path / "cifar-10-batches-bin"
    first = save(folder / "DATA_BATCH_1.BIN", binary)
    save(folder / "data_batch_1", pickled)
    save(tmp_path / "cifar-10-batches-py" / "data_batch_1", pickled)
    _same(jd.read_cifar(tmp_path), images, labels)
    with pytest.raises(FileNotFoundError, match="no CIFAR test files"):
        jd.read_cifar(tmp_path, "test")
    test = save(folder / "test_batch.bin", binary * 2)
    assert (len(jd.read_cifar(folder / "*")), len(jd.read_cifar(test))) == (2, 4)
    with pytest.raises(ValueError, match="training data"):
        jd.read_cifar(first, "test")
    with pytest.raises(ValueError, match="'train' or 'test'"):
        jd.read_cifar(folder, "validation")
    save(folder / "data_batch_3.bin", binary)
    with pytest.raises(ValueError, match="lacks data_batch_2"):
        jd.read_cifar(folder, skip_bad=True)
    assert len(jd.read_cifar(folder / "data_batch_[13]*")) == 4
    hundred = save(tmp_path / "cifar-100-binary" / "train.bin", files.cifar(2, 100)[2])
    with pytest.raises(ValueError, match="several datasets"):
        jd.read_cifar(tmp_path)
    with pytest.raises(ValueError, match="is CIFAR-10, but"):
        jd.read_cifar([first, hundred])


def test_files_of_other_names_never_mix_splits(tmp_path):
    for name in ("my_train.bin", "my_test.bin"):
        save(tmp_path / name, files.cifar(2)[2])
    assert len(jd.read_cifar(tmp_path)) == len(jd.read_cifar(tmp_path, "test")) == 2
    save(tmp_path / "my_val.bin", files.cifar(2)[2])
    with pytest.raises(ValueError, match="several splits"):
        jd.read_cifar(tmp_path)


def test_damaged_and_oversized_archives(tmp_path, monkeypatch):
    binary, stream = files.cifar(5)[2], io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w") as tar:
        entry = tarfile.TarInfo("../data_batch_1.bin")
        entry.size = len(binary)
        tar.addfile(entry, io.BytesIO(binary))
    packed = gz(stream.getvalue())
    between_files = stream.getvalue()[: 512 + len(binary) + -len(binary) % 512]
    for data in [packed[:5000], files.flip(packed, 5000), between_files[:5000], between_files]:
        with pytest.raises(ValueError, match=r"a\.tgz is (damaged|cut short)"):
            jd.read_cifar(save(tmp_path / "in" / "a.tgz", data))
    assert len(jd.read_cifar(save(tmp_path / "in" / "a.tgz", packed))) == 5
    assert [path.name for path in tmp_path.rglob("*")] == ["in", "a.tgz"]
    monkeypatch.setattr(limits, "FREE_EXPANSION_BYTES", 10_000)
    with pytest.raises(ValueError, match="limit for an archive"):
        jd.read_cifar(tmp_path / "in" / "a.tgz", skip_bad=True)


IMAGES = np.arange(60, dtype=np.uint8).reshape(5, 3, 4)
LABELS = np.array([3, 1, 0, 2, 3], np.uint8)


def _idx(folder, name="train-{}-idx{}-ubyte", images=IMAGES, labels=LABELS, pack=bytes):
    return [
        save(folder / name.format("images", 3), pack(files.idx(images))),
        save(folder / name.format("labels", 1), pack(files.idx(labels))),
    ]


@pytest.mark.parametrize("pack", [bytes, gz])
@pytest.mark.parametrize(
    "name",
    [
        "train-{}-idx{}-ubyte",
        "train-{}.idx{}-ubyte",
        "train-{}-idx{}-ubyte.gz",
        "TRAIN-{}.IDX{}-UBYTE.GZ",
        "MNIST/raw/emnist-digits-train-{}-idx{}-ubyte",
        "train-{0}-idx{1}-ubyte/train-{0}.idx{1}-ubyte",
    ],
)
def test_idx_names(tmp_path, name, pack):
    paths = _idx(tmp_path, name, pack=pack)
    _idx(tmp_path, name.lower().replace("train", "t10k"), IMAGES[:2], LABELS[:2])
    for path in [tmp_path, paths, paths[::-1], *[paths[0]] * (paths[0].parent == paths[1].parent)]:
        _same(jd.read_idx(path), IMAGES[..., None], LABELS)
    assert len(jd.read_idx(tmp_path, "test")) == 2
    assert jd.read_idx(tmp_path).class_names == ["0", "1", "2", "3"]


def test_idx_twins_are_one_but_two_sets_are_an_error(tmp_path):
    for name in [
        "train-{}.idx{}-ubyte",
        "train-{}-idx{}-ubyte.gz",
        "train-{0}-idx{1}-ubyte/train-{0}-idx{1}-ubyte",
    ]:
        _idx(tmp_path / "MNIST", name)
    assert len(jd.read_idx(tmp_path)) == 5
    with pytest.raises(FileNotFoundError, match="t10k-images"):
        jd.read_idx(tmp_path, "test")
    _idx(tmp_path / "FashionMNIST")
    with pytest.raises(ValueError, match="several files of train images"):
        jd.read_idx(tmp_path)


@pytest.mark.parametrize("dtype", ["i1", "i2", "i4", "f4", "f8"])
def test_idx_dtypes(tmp_path, dtype):
    images = (IMAGES.astype(dtype) - 30).reshape(5, 2, 2, 3)
    rows = np.column_stack([LABELS, LABELS + 9]).astype("i4")
    _same(jd.read_idx(_idx(tmp_path, images=images, labels=rows)), images, LABELS)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (files.idx(IMAGES)[:-1], "offset 64: .*lacks 1 of.*skip_bad"),
        (files.idx(IMAGES) + b"\0", "should end at offset 76"),
        (files.idx(IMAGES[:4]), "4 images, but .* 5 labels"),
        (files.idx(IMAGES)[:10], "inside its header"),
        (b"<html>Not found", "not an IDX file"),
        (files.idx(LABELS), r"shape \(\)"),
        (struct.pack(">4I", 0x803, 5, 2**31, 2**31), "the limit is"),
        (gz(struct.pack(">4I", 0x803, 2**31, 28, 28)), "The limit is"),
        (files.flip(gz(files.idx(IMAGES)), -8), "damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_idx_damage(tmp_path, data, cause):
    save(_idx(tmp_path)[0], data)
    with pytest.raises(ValueError, match=f"train-images-idx3-ubyte.*{cause}"):
        jd.read_idx(tmp_path)


def test_idx_skips_a_cut_tail(tmp_path):
    save(_idx(tmp_path)[1], files.idx(LABELS)[:-2])
    with pytest.warns(UserWarning, match="lacks 2 of"):
        _same(jd.read_idx(tmp_path, skip_bad=True), IMAGES[:3, ..., None], LABELS[:3])


def test_fixed_length_records(tmp_path):
    like_gzip = save(tmp_path / "a", b"\x1f\x8b\x08abc")
    paths = [like_gzip, save(tmp_path / "b", b""), save(tmp_path / "c.GZ", gz(b"defghi"))]
    ds = jd.read_fixed_length_records(paths, 3)
    assert whole(ds.select([3, 1, 2, 0])).tobytes() == b"ghiabcdef\x1f\x8b\x08"
    with pytest.raises(ValueError, match=r"offset 4: .* 2 of that record's 4 .*record_bytes"):
        jd.read_fixed_length_records(paths, 4)
    paths.append(save(tmp_path / "d.gz", gz(b"jklm")[:-1]))
    with pytest.warns(UserWarning, match="skipped 3 "):
        assert len(lists(jd.read_fixed_length_records(paths, 4, skip_bad=True))) == 2
    for width in [0, 1.5, True, 2**31]:
        with pytest.raises((TypeError, ValueError), match="record_bytes"):
            jd.read_fixed_length_records(paths, width)
    save(like_gzip, b"abc")
    with pytest.raises(ValueError, match=r"had 6 bytes .* now has 3"):
        whole(ds)
