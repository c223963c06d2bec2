"""Values of other libraries, and Python's numbers, come through right or are refused."""

import io

import jax
import numpy as np
import pytest
from PIL import Image, ImageOps
from recipes import mesh

import jaxdata as jd
from jaxdata import Dataset as D


class Items:
    def __init__(self, items):
        self._items = items

    def __len__(self):
        return len(self._items)

    def __getitem__(self, index):
        return self._items[index]


def mapped(items):
    return D.range(len(items)).map(lambda i: items[i], host=True)


ROUTES = {
    "slices": D.from_tensor_slices,
    "tensors": lambda items: D.from_tensors(items).unbatch(),
    "list": D.from_source,
    "source": lambda items: D.from_source(Items(items)),
    "generator": lambda items: D.from_generator(lambda: items),
    "host map": mapped,
    "windows": lambda items: D.from_windows(items, 1).unbatch(),
    "inner": lambda items: D.range(len(items)).flat_map(lambda i: D.from_tensors(items[i])),
    "padded": lambda items: mapped(items).padded_batch(1).unbatch(),
    "cache": lambda items: mapped(items).cache(),
    "folder": lambda items: mapped(items).cache("cache"),
}


@pytest.fixture(params=ROUTES)
def route(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return ROUTES[request.param]


def read(ds):
    return [element.tolist() for element in jd.as_numpy(ds)]


def test_masked_values_are_refused(route):
    data = np.ma.masked_equal([[1.0, 2.0], [3.0, -9.0]], -9)
    for items in list(data), list(data[1]):
        with pytest.raises(ValueError, match="masked"):
            read(route(items))


def test_an_array_that_masks_nothing_is_its_data(route):
    assert read(route(list(np.ma.masked_equal([[1, 2], [3, 4]], -9)))) == [[1, 2], [3, 4]]


def test_whole_masked_arrays_are_refused():
    data = np.ma.masked_equal([1, 0, 2], 0)
    records = np.ma.array([(1, 2.0)], "i4,f4", mask=[(False, True)])
    for build in [
        lambda: D.from_windows({"x": data}, 2),
        lambda: D.from_tensor_slices(records),
        lambda: D.from_tensors(data),
        lambda: D.range(3).sample(data),
        lambda: D.range(3).select(data),
    ]:
        with pytest.raises(ValueError, match="masked"):
            build()


def photo(orientation):
    exif, file = Image.Exif(), io.BytesIO()
    exif[0x0112] = orientation
    Image.fromarray(np.uint8([[1, 2, 3]])).save(file, "PNG", exif=exif)
    return Image.open(file)


@pytest.mark.parametrize(
    ("image", "cause"),
    [
        (lambda: Image.new("RGB", (2, 2), "red").quantize(), "palette"),
        (lambda: Image.new("CMYK", (2, 2)), "CMYK"),
        (lambda: photo(6), "EXIF"),
        (lambda: photo(3).convert("RGB"), "EXIF"),
    ],
)
def test_a_pillow_image_with_two_meanings_is_refused(route, image, cause):
    with pytest.raises(ValueError, match=cause):
        read(route([image()]))


def test_other_pillow_images_are_their_pixels(route):
    images = [ImageOps.exif_transpose(photo(6)), photo(1).transpose(Image.Transpose.ROTATE_90)]
    assert read(route(images)) == [[[1], [2], [3]], [[3], [2], [1]]]


def test_an_image_of_one_bit_is_valid_bools(route):
    (pixels,) = jd.as_numpy(route([Image.fromarray(np.array([[True, False]]))]))
    assert (pixels.dtype, pixels.tobytes()) == (bool, b"\1\0")


def test_pandas_is_read_by_position():
    pd = pytest.importorskip("pandas")
    table = pd.DataFrame({0: [10, 20, 30], 1: [0.5, 1.5, 2.5]}, index=[2, 0, 1])
    for source in D.from_source, D.from_tensor_slices:
        assert read(source(table[0])) == [10, 20, 30]
    assert read(D.from_windows(table[0], 2)) == [[10, 20], [20, 30]]
    assert list(jd.as_numpy(D.from_source(table)))[1] == {0: 20, 1: 1.5}
    nullable = pd.DataFrame({"a": [1, None], "b": [3, 4]}, dtype="Int64")
    np.testing.assert_array_equal(read(D.from_tensor_slices(nullable)), [[1, 3], [np.nan, 4]])


def test_pandas_rounds_no_integer():
    pd = pytest.importorskip("pandas")
    for n in 2**53 + 1, 2**24 + 1:
        for x in pd.Series([n, None], dtype="Int64"), pd.DataFrame({"id": [n], "x": [0.5]}):
            with pytest.raises(ValueError, match=f"integer {n}"):
                list(D.from_tensor_slices({"x": x}))


@pytest.mark.parametrize("deliver", [iter, jd.as_numpy])
def test_ints_after_floats_are_floats(route, deliver):
    batches = list(deliver(route([0.5, 1, 2, 3]).batch(2)))
    assert [batch.tolist() for batch in batches] == [[0.5, 1], [2, 3]]
    assert batches[0].dtype == batches[1].dtype


@pytest.mark.parametrize("name", ROUTES)
def test_floats_after_ints_are_refused_unless_they_can_be_seen_ahead(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ds = ROUTES[name]([0, 1, 2.5, 3])
    if name in ("source", "generator", "host map"):
        with pytest.raises((TypeError, ValueError), match="dtype"):
            list(ds.batch(2))
    elif name not in ("inner", "padded"):
        assert [batch.dtype for batch in ds.batch(2)] == [np.float32] * 2
        assert read(ds) == [0, 1, 2.5, 3]


@pytest.mark.parametrize("name", ["source", "host map"])
def test_a_device_map_never_takes_a_float_field_for_ints(name):
    ds = ROUTES[name]([0.5, 0.5, 2**17]).batch(2)
    for wraps in lambda x: x * x, jax.jit(lambda x: x * x / 2):
        with pytest.raises(TypeError, match="one dtype"):
            list(ds.map(wraps))
    assert read(ds.map(lambda x: x / 2 * x)) == [[0.125, 0.125], [2**33]]
    assert read(ds.map(lambda x: x.astype(np.int32))) == [[0, 0], [2**17]]
    always_float = ROUTES[name]([0, 0.5, 0.5, 1]).map(lambda x: x * 2).batch(2)
    repr(always_float)  # It sees only the ints at the two ends.
    assert read(always_float) == [[0, 1], [1, 2]]


def test_a_refused_batch_is_not_skipped():
    batches = iter(mapped([np.float32(1), np.uint8(2), np.float32(3)]).batch(1))
    next(batches)
    for _ in range(2):
        with pytest.raises(TypeError, match="from float32 to uint8"):
            next(batches)


@pytest.mark.parametrize("size", [1, 2])
def test_no_integer_beside_floats_is_rounded(route, size):
    for large in 2**53 + 1, 2**63 - 1:
        with pytest.raises(ValueError, match=f"integer {large}"):
            read(route([0.5, large]).batch(size))


@pytest.mark.parametrize("size", [1, 2])
def test_nor_does_a_device_round_one(route, size):
    ds = route([0.5, 2**24 + 1]).batch(size)
    assert np.ravel(read(ds)).tolist() == [0.5, 2**24 + 1]
    with pytest.raises(ValueError, match=f"integer {2**24 + 1}"):
        list(ds)


def test_the_parts_of_a_join_get_the_dtype_of_its_spec():
    ds = D.range(8).concatenate(D.from_tensor_slices(np.full(8, 0.5))).batch(8)
    batches = list(ds.prefetch_to_device(mesh()))
    assert [batch.dtype for batch in batches] == [ds.element_spec.dtype] * 2
    assert batches[0].sharding == batches[1].sharding
    narrow = D.range(2, output_type=np.int32).concatenate(D.range(2**40, 2**40 + 1))
    assert [x.dtype for x in jd.as_numpy(narrow)] == [np.int64] * 3


def test_records_and_empty_lists_keep_one_dtype():
    rows = [{"price": 0, "ids": [1]}, {"price": 0.5, "ids": []}]
    batches = list(D.from_source(rows).batch(1))
    assert [(b["price"].dtype, b["ids"].dtype) for b in batches] == [(np.float32, np.int32)] * 2
