"""`read_coco`, `read_voc` and `read_yolo`."""

import functools
import json
import warnings

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco_masks
from pycocotools.coco import COCO

import jaxdata as jd
from jaxdata import augment

BOX = [0.25, 0.25, 0.75, 0.5]


def picture(path, size=(20, 40), **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", size[::-1]).save(path, **options)


def text(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@pytest.fixture
def coco(tmp_path):
    picture(tmp_path / "images" / "a.jpg")
    picture(tmp_path / "images" / "b.png")
    code = coco_masks.encode(np.eye(20, 40, dtype=np.uint8, order="F"))
    objects = [
        {"bbox": [10, 5, 10, 10], "segmentation": [[10, 5, 20, 5, 20, 15.5], [1, 1, 5, 1, 3, 4]]},
        {"bbox": [30, -10, 20, 20], "segmentation": {"size": [20, 40], "counts": [30, 9, 761]}},
        {"bbox": [5, 5, 0, 3], "segmentation": code | {"counts": code["counts"].decode()}},
    ]
    objects[0]["keypoints"] = [20, 10, 2, 10, 5, 1, 0, 0, 0]
    objects[1] |= {"iscrowd": 1, "category_id": 90}
    return {
        "images": [
            {"id": 9, "file_name": "a.jpg", "height": 20, "width": 40},
            {"id": 2**40, "file_name": "C:\\data\\b.png", "height": 20, "width": 40},
        ],
        "categories": [
            {"id": 90, "name": "é"},
            {"id": 3, "name": "person", "keypoints": ["nose", "right_eye", "left_eye"]},
        ],
        "annotations": [
            {"id": i, "image_id": 9, "category_id": 3} | x for i, x in enumerate(objects)
        ],
    }


@pytest.fixture
def read(tmp_path):
    def from_contents(*contents, encoding="utf-8", **options):
        dumped = [json.dumps(each, ensure_ascii=False).encode(encoding) for each in contents]
        names = [text(tmp_path / f"{n}.json", data) for n, data in enumerate(dumped)]
        return jd.read_coco(names, tmp_path / "images", **options)

    return from_contents


def assert_equal_to_pycocotools(ds, path):
    theirs = COCO(path)
    for x, image in zip(ds.as_numpy_iterator(), theirs.dataset["images"], strict=True):
        objects = theirs.imgToAnns[image["id"]]
        assert x["image_id"] == image["id"]
        assert [ds.category_ids[n] for n in x["labels"]] == [a["category_id"] for a in objects]
        boxes = augment.boxes_to_coco(x["boxes"], x["image_size"])
        for box, mask, share, each in zip(
            boxes, x["masks"], x["boxes_share"], objects, strict=True
        ):
            with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
                np.testing.assert_array_equal(mask, theirs.annToMask(each))
            if share > 0.999:
                np.testing.assert_allclose(box, each["bbox"], atol=0.02)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_coco(coco, read, encoding):
    ds = read(coco, encoding=encoding)
    assert (ds.class_names, ds.category_ids) == (["person", "é"], [3, 90])
    assert ds.shuffle().flip_pairs == [(2, 1)]
    full, empty = ds.as_numpy_iterator()
    assert full["boxes"][:2].tolist() == [BOX, [0, 0.75, 0.5, 1]]
    assert full["boxes_valid"].tolist() == [True, True, False]
    assert full["boxes_share"].tolist() == [1, 0.25, 0]
    assert (full["labels"].tolist(), full["is_crowd"].tolist()) == ([0, 1, 0], [0, 1, 0])
    assert full["keypoints"][0, :2].tolist() == [[0.5, 0.5], [0.25, 0.25]]
    assert (full["keypoints_valid"][0].tolist(), full["keypoints_seen"].sum()) == ([1, 1, 0], 1)
    assert (empty["image_id"], empty["boxes"].shape) == (2**40, (0, 4))
    assert (empty["masks"].shape, empty["keypoints"].shape) == ((0, 20, 40), (0, 3, 2))
    assert "masks" not in read(coco, masks=False).element_spec


def test_a_field_alone_is_that_of_the_whole(coco, read):
    ds = read(coco)
    whole = list(ds.as_numpy_iterator())
    for field in whole[0]:
        for alone, example in zip(ds[field].as_numpy_iterator(), whole, strict=True):
            np.testing.assert_array_equal(alone, example[field], strict=True)


def test_coco_equals_pycocotools(coco, read, tmp_path):
    assert_equal_to_pycocotools(read(coco), tmp_path / "0.json")


@pytest.mark.slow
def test_real_coco_equals_pycocotools(shared):
    folder = shared / "coco_json"
    path = folder / "annotations" / "instances_train2017.json"
    assert_equal_to_pycocotools(jd.read_coco(path, folder / "train2017"), path)
    ds = jd.read_coco(folder / "annotations" / "*.json", folder / "train2017", masks=False)
    assert (len(ds.class_names), len(ds.flip_pairs), len(ds[0]["captions"])) == (80, 8, 5)
    assert sum(len(x["boxes"]) for x in ds.as_numpy_iterator()) == len(COCO(path).anns)


def test_several_files_describe_the_same_objects(coco, read):
    people = coco | {"annotations": [dict(coco["annotations"][0])]}
    del coco["annotations"][0]["keypoints"]
    said = {"images": coco["images"], "annotations": [{"id": 0, "image_id": 9, "caption": "007"}]}
    full, empty = read(coco, people, said).as_numpy_iterator()
    assert (len(full["boxes"]), full["keypoints_valid"].sum()) == (3, 2)
    assert (full["captions"].tolist(), empty["captions"].tolist()) == (["007"], [])


@pytest.mark.parametrize("lacking", [{}, {"bbox": []}, {"bbox": None}])
def test_an_object_with_no_box_gets_that_of_its_mask(coco, read, lacking):
    for each in coco["annotations"]:
        del each["bbox"]
        each |= lacking
    coco["annotations"][0]["segmentation"] = [10, 5, 20, 5, 20, 15, 10, 15]
    coco["images"][0] |= {"height": "20", "width": 40.0}
    x = next(read(coco).as_numpy_iterator())
    np.testing.assert_allclose(x["boxes"], [BOX, [0.5, 0.025, 0.95, 0.05], [0, 0, 1, 0.5]])
    assert (x["boxes_valid"].all(), x["masks"].sum((1, 2)).tolist()) == (True, [100, 9, 20])


def test_annotations_of_pixels_as_stored_are_turned_with_them(coco, read, tmp_path):
    (exif := Image.Exif())[0x0112] = 6
    stored = read(coco)[0]["masks"]
    picture(tmp_path / "images" / "a.jpg", exif=exif)
    x = jd.io.decode_image(next(read(coco).as_numpy_iterator()))
    assert (x["image"].shape, x["boxes"][0].tolist()) == ((40, 20, 3), [0.25, 0.25, 0.5, 0.75])
    np.testing.assert_array_equal(x["masks"], np.rot90(stored, -1, (1, 2)))


def test_a_few_lines_make_batches_and_a_picture(coco, read, tmp_path):
    coco["annotations"].append({"image_id": 9, "caption": "é"})
    ds = read(coco).map(lambda x: x | {"image_id": 0}, host=True)
    ds = ds.decode_images((16, 16), fit="pad").pad_to(4, value=-1).pad_to({"captions": 2})
    flip = augment.with_fields(augment.flip_left_right, flip_pairs=ds.flip_pairs)
    (batch,) = ds.map(flip).batch(2)
    assert (batch["masks"].shape, batch["is_crowd"].shape) == ((2, 4, 16, 16), (2, 4))
    assert (
        batch["boxes_valid"].sum(1).tolist()
        == batch["keypoints_valid"].sum((1, 2)).tolist()
        == [2, 0]
    )
    assert (batch["labels"][0].tolist(), batch["masks"][1].any()) == ([0, 1, 0, -1], False)
    assert batch["captions"].tolist() == [["é", ""], ["", ""]]
    with pytest.raises(ValueError, match="has 3 rows in 'boxes'"):
        list(read(coco, masks=False).pad_to(2))
    drawn = [np.array(jd.show_examples(read(coco, masks=masks).take(1))) for masks in (True, False)]
    assert (drawn[0] != drawn[1]).any()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda c: c["images"][1].update(file_name="c.jpg"), r"list c\.jpg, which is not in"),
        (lambda c: c["images"][1].update(file_name="x/a.jpg"), r"list x/a\.jpg, which is not in"),
        (lambda c: c["images"][1].update(id=9), "share the id 9"),
        (lambda c: c["images"][0].update(height=40), r"a\.jpg.*annotations are for \(40, 40\)"),
        (lambda c: c["annotations"][0].update(image_id=1), "image 1, which is not listed"),
        (lambda c: c["annotations"][0].update(category_id=0), r"image 9 of .*0\.json.*category 0"),
        (lambda c: c["annotations"].append({"image_id": 9, "category_id": 3}), "'bbox' is missing"),
        (lambda c: c["annotations"][0].update(segments_info=[]), r"0\.json.*panoptic"),
        (lambda c: c["annotations"][0].update(bbox=[1, 2, 3]), "a.jpg|image 9"),
        (lambda c: c["annotations"][1]["segmentation"].update(counts=[9]), "do not add up"),
        (lambda c: c.pop("images"), r"0\.json as COCO's JSON: 'images' is missing"),
    ],
)
def test_bad_coco_is_named(coco, read, spoil, message):
    spoil(coco)
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        list(read(coco).as_numpy_iterator())


def test_a_cut_image_is_named_from_within_a_host_map(coco, read, tmp_path):
    text(tmp_path / "images/a.jpg", (tmp_path / "images/a.jpg").read_bytes()[:-9])
    jitter = functools.partial(jd.io.decode_scale_jitter, size=(8, 8))
    ds = read(coco).shuffle(seed=0).random_map(jitter, seed=0, host=True)
    with pytest.raises(ValueError, match=r"(?s)cut short.*is from .*a\.jpg"):
        list(ds.as_numpy_iterator())


def voc_file(folder, name, *classes, size=(20, 40)):
    corners = "<xmin>10</xmin><ymin>5.0</ymin><xmax>20</xmax><ymax>15</ymax>"
    part = "<part><name>hand</name><bndbox><xmin>1</xmin></bndbox></part>"
    objects = [f"<object>{part}<name> {c} </name><bndbox>{corners}</bndbox>" for c in classes]
    body = "".join(f"{x}<difficult>{n}</difficult></object>" for n, x in enumerate(objects))
    head = f"<size><height>{size[0]}</height><width>{size[1]}</width></size>"
    picture(folder / "JPEGImages" / f"{name}.JPG", format="JPEG")
    return text(folder / "Annotations" / f"{name}.xml", f"<annotation>{head}{body}</annotation>")


def test_voc(tmp_path):
    voc_file(tmp_path, "001", "dog", "zebra", size=(0, 0))
    voc_file(tmp_path, "b c")
    broken = voc_file(tmp_path, "d", "cat")
    text(tmp_path / "ImageSets/Main/val.txt", "\ufeffb c\r\n\r\n001 \r\n")
    ds = jd.read_voc(tmp_path, "val")
    empty, full = ds.as_numpy_iterator()
    assert (ds.class_names, len(jd.read_voc(tmp_path))) == (["cat", "dog", "zebra"], 3)
    assert (full["image_id"], full["labels"].tolist()) == ("001", [1, 2])
    assert (full["boxes"].tolist(), full["is_difficult"].tolist()) == ([BOX] * 2, [False, True])
    assert empty["boxes"].shape == (0, 4)
    with pytest.raises(ValueError, match=r"001\.xml has an object of the class 'zebra'"):
        jd.read_voc(tmp_path, "val", class_names=["dog"])
    with pytest.raises(ValueError, match=r"no split 'vals'. Did you mean 'val'"):
        jd.read_voc(tmp_path, "vals")
    broken.write_bytes(broken.read_bytes()[:-9])
    with pytest.raises(ValueError, match=r"Cannot read .*d\.xml"):
        jd.read_voc(tmp_path, "val")
    (tmp_path / "JPEGImages" / "001.JPG").unlink()
    with pytest.raises(FileNotFoundError, match="has no image for '001'"):
        jd.read_voc(tmp_path, "val")


@pytest.mark.parametrize(("images", "notes"), [("", ""), ("images", "annotations")])
def test_voc_files_as_labelling_tools_lay_them_out(tmp_path, images, notes):
    for split, classes in {"train": ["cat", "dog"], "valid": ["dog"]}.items():
        content = voc_file(tmp_path, "a", *classes).read_bytes()
        text(tmp_path / "export" / split / notes / "a.xml", content)
        picture(tmp_path / "export" / split / images / "a.jpg")
    for ds in (jd.read_voc(tmp_path / "export", "valid"), jd.read_voc(tmp_path / "export/valid")):
        (x,) = ds.as_numpy_iterator()
        assert (ds.class_names, x["labels"].tolist()) == (["cat", "dog"], [1])
        assert x["boxes"].tolist() == [BOX]


def test_vocs_lists_for_segmentation_give_its_masks(tmp_path):
    voc_file(tmp_path, "a", "dog")
    text(tmp_path / "ImageSets/Segmentation/val.txt", "a")
    with pytest.raises(FileNotFoundError, match="has no mask for 'a'"):
        jd.read_voc(tmp_path, "Segmentation/val")
    mask = Image.fromarray(np.eye(20, 40, dtype=np.uint8) * 12)
    mask.putpalette(range(255))
    mask.save(text(tmp_path / "SegmentationClass/a.png", ""))
    (x,) = jd.read_voc(tmp_path, "Segmentation/val").decode_images((40, 80)).as_numpy_iterator()
    np.testing.assert_array_equal(x["mask"], np.repeat(np.repeat(mask, 2, 0), 2, 1))


@pytest.mark.parametrize(
    ("images", "config", "names"),
    [
        ("images/val", None, ["0", "1"]),
        ("val/images", "val: ../val/images\nnames: [no, 1.0]", ["no", "1.0"]),
        ("images/v", "path: /gone\nval: [images/v]\nnames: {1: b, 0: a}", ["a", "b"]),
        ("v/images", "val: /content/set/v/images\nnames: [a, b]", ["a", "b"]),
        ("images/v", "val: list.txt\nnames: [a, b, c]", ["a", "b", "c"]),
    ],
)
def test_yolo(tmp_path, images, config, names):
    root = tmp_path / "images" / "set"
    for name in ("a.1.jpg", "b.png", "c.jpg"):
        picture(root / images / name)
    labels = root / images.replace("images", "labels")
    text(labels / "a.1.txt", "\ufeff1.0 0.375 0.5 0.25 0.5\r\n\r\n0\t1 0.5 0.5 1e0 \r\n")
    text(labels / "b.txt", "")
    text(root / "list.txt", "".join(f"./{images}/{n}\n" for n in ("a.1.jpg", "b.png", "c.jpg")))
    config and text(root / "data.yaml", config)
    ds = jd.read_yolo(root, "val")
    full, *empty = ds.as_numpy_iterator()
    assert (ds.class_names, full["image_id"], full["labels"].tolist()) == (names, "a.1", [1, 0])
    assert full["boxes"].tolist() == [BOX, [0, 0.75, 1, 1]]
    assert [len(x["boxes"]) for x in empty] == [0, 0]


def test_yolo_gives_no_other_images_for_a_split(tmp_path):
    for root, name in [(tmp_path, "near"), (tmp_path / "far", "far")]:
        picture(root / "images/train" / f"{name}.jpg")
        text(root / "labels/train" / f"{name}.txt", "0 .5 .5 1 1")
    text(tmp_path / "data.yaml", "path: far\ntrain: images/train\nval: /gone/images\ntest: # none")
    assert jd.read_yolo(tmp_path, "train")[0]["image_id"] == "far"
    for split in ("val", "test"):
        with pytest.raises(FileNotFoundError, match=f"Cannot find the split '{split}'"):
            jd.read_yolo(tmp_path, split)


@pytest.mark.parametrize(
    ("folder", "split", "others"),
    [
        ("", None, {"classes.txt": "a\nb\n"}),
        ("images", None, {"classes.txt": "a\nb\n"}),
        ("valid", "valid", {"valid/_darknet.labels": "a\nb"}),
        ("obj_data", "train", {"obj.names": "a\nb\n", "train.txt": "data/obj_data/x.jpg\n"}),
        ("d/e", "val", {"data.yaml": "val: v.txt\nnames: [a, b]", "v.txt": "data\\d\\e\\x.jpg"}),
    ],
    ids=["labelimg", "one folder", "roboflow", "cvat", "windows"],
)
def test_yolo_files_beside_their_images(tmp_path, folder, split, others):
    picture(tmp_path / folder / "x.jpg")
    for name, content in (others | {f"./{folder}/x.txt": "1 0.375 0.5 0.25 0.5"}).items():
        text(tmp_path / name, content)
    (x,) = (ds := jd.read_yolo(tmp_path, split)).as_numpy_iterator()
    assert (ds.class_names, x["labels"].tolist(), x["boxes"].tolist()) == (["a", "b"], [1], [BOX])


def test_yolo_polygons_and_keypoints(tmp_path):
    picture(tmp_path / "images" / "a.jpg")
    label = text(tmp_path / "labels" / "a.txt", "0 .25 .25 .5 .25 .5 .75 .25 .75")
    text(tmp_path / "labels" / "classes.txt", "square\n")
    (x,) = (ds := jd.read_yolo(tmp_path)).as_numpy_iterator()
    assert (ds.class_names, x["boxes"].tolist(), x["masks"].sum()) == (["square"], [BOX], 100)
    assert x["masks"][0, 5:15, 10:20].all()
    text(label, "0 .5 .5 1 1 .25 .5 0 0")
    ds = jd.read_yolo(text(tmp_path / "pose.yaml", "kpt_shape: [2, 2]\nflip_idx: [1, 0]"))
    (x,) = ds.as_numpy_iterator()
    assert (x["keypoints"][0, 0].tolist(), ds.flip_pairs) == ([0.5, 0.25], [(0, 1)])
    assert x["keypoints_valid"].tolist() == [[True, False]]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("labels/a.txt", "0 .5 .5 .1 .1\n0 .5 .5 .1", r"line 2 of .*a\.txt: it has 3 numbers"),
        ("labels/a.txt", "0 0,5 0,5 0,1 0,1", r"line 1 of .*a\.txt.*'0,5'"),
        ("labels/a.txt", "-1 .5 .5 .1 .1", "no class"),
        ("labels/a.txt", "0 20 10 5 5", r"a\.jpg.*from 0 to 1"),
        ("labels/a.txt", "0 nan .5 .1 .1", r"a\.jpg.*not a number"),
        ("labels/b.txt", "0 .5 .5 .1 .1", r"b\.txt has no image"),
        ("boxes/a.txt", "0 .5 .5 .1 .1", "pass that as labels"),
        ("data.yaml", "", r"data\.yaml: it has no keys"),
    ],
)
def test_bad_yolo_is_named(tmp_path, name, content, message):
    picture(tmp_path / "images" / "a.jpg")
    text(tmp_path / name, content)
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        list(jd.read_yolo(tmp_path).as_numpy_iterator())


@pytest.mark.slow
def test_real_voc_and_yolo(shared):
    train, val = (jd.read_voc(shared / "voc", split) for split in ("train", "val"))
    assert train.class_names == val.class_names == ["Platelets", "RBC", "WBC"]
    for ds in (train, jd.read_yolo(shared / "coco", labels="boxes")):
        batch = ds.decode_images((32, 32)).pad_to(64).batch(len(ds))[0]
        assert batch["boxes_valid"].sum() > 5 * len(ds)
