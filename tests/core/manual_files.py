"""Small stand-ins for the files that the manual's examples open."""

import contextlib
import io
import json
import pathlib
import sqlite3
import tarfile
import wave

import numpy as np
from PIL import Image


def write_for(code):
    """Writes into the working folder the files whose names occur in `code`."""
    for name, write in WRITERS.items():
        if f'"{name}' in code:
            write()


def put(path, content):
    path = pathlib.Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)


def put_json_lines(path, records):
    put(path, "".join(f"{json.dumps(record)}\n" for record in records))


def jpeg(width=40, height=30):
    file = io.BytesIO()
    Image.new("RGB", (width, height), "orange").save(file, "JPEG")
    return file.getvalue()


def tars():
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w") as tar:
        for n in range(100):
            for name, content in {f"{n}.jpg": jpeg(), f"{n}.cls": b"1"}.items():
                member = tarfile.TarInfo(name)
                member.size = len(content)
                tar.addfile(member, io.BytesIO(content))
    return {f"{split}-{n}.tar": file.getvalue() for split in ("train", "val") for n in range(8)}


def photos():
    for n in range(32):
        put(f"photos/train/{'cat' if n % 2 else 'dog'}/{n}.jpg", jpeg())
    put("photos/val/dog/0.jpg", jpeg())
    put("photos/labels.csv", "file,label\ntrain/dog/0.jpg,1\ntrain/cat/1.jpg,0\n")


def coco():
    images, objects = [], []
    for n in range(16):
        width, height = (40, 30) if n % 2 else (30, 40)
        put(f"coco/train2017/{n}.jpg", jpeg(width, height))
        images.append({"id": n, "file_name": f"{n}.jpg", "width": width, "height": height})
        objects.append({"id": n, "image_id": n, "category_id": 1, "bbox": [2, 4, 10, 20]})
    found = {"images": images, "annotations": objects, "categories": [{"id": 1, "name": "cat"}]}
    put("coco/instances_train2017.json", json.dumps(found))


def tables():
    rows = [f"{20 + n if n % 9 else ''},{n}.5,{'SCQ'[n % 3]},{n % 2}\n" for n in range(50)]
    put("passengers.csv", "age,fare,port,survived\n" + "".join(rows))
    put("sales.csv", "day,shop,price\n01/02/2024,1,$3.50\n02/02/2024,,$1.00\nTotal,,$4.50\n")
    put_json_lines("events-0.jsonl", [{"user": 1, "items": [3, 4]}])


def reviews():
    import pyarrow.parquet

    pathlib.Path("reviews").mkdir()
    table = pyarrow.table({"text": ["Good."], "stars": [5]})
    pyarrow.parquet.write_table(table, "reviews/0.parquet")


def imagenet():
    import google_crc32c
    from tensorflow_datasets.proto import tf_example_pb2

    def checked(data):
        crc = google_crc32c.value(data)
        return data + (((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32).to_bytes(4, "little")

    example = tf_example_pb2.Example()
    example.features.feature["image/encoded"].bytes_list.value.append(jpeg())
    example.features.feature["image/class/label"].int64_list.value.append(1)
    record = example.SerializeToString()
    put("imagenet/train-0", 32 * (checked(len(record).to_bytes(8, "little")) + checked(record)))


def texts():
    put_json_lines("web/0.jsonl", 100 * [{"text": "Some words. " * 10}])
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    put_json_lines("chats.jsonl", 100 * [{"messages": turns}])
    put("books/0.bin", np.arange(10_000, dtype=np.uint16).tobytes())


def words():
    rows = ["audio,samples,label"]
    for n in range(8):
        path, file = f"words/{'yes' if n % 2 else 'no'}/{n}.wav", io.BytesIO()
        with wave.open(file, "wb") as sound:
            sound.setparams((1, 2, 16_000, 0, "NONE", ""))
            sound.writeframes(bytes(2 * 3000 * (n + 1)))
        put(path, file.getvalue())
        rows.append(f"{path},{3000 * (n + 1)},{n % 2}")
    put("manifest.csv", "\n".join(rows))


def videos():
    import av

    with av.open("clip.mp4", "w") as file:
        stream = file.add_stream("mpeg4", 25, width=64, height=48)
        for _ in range(40):
            file.mux(stream.encode(av.VideoFrame.from_ndarray(np.zeros((48, 64, 3), np.uint8))))
        file.mux(stream.encode())
    put("kinetics.csv", "video,label\n" + 4 * "clip.mp4,0\n")


def scans():
    import h5py

    with h5py.File("scans.h5", "w") as file:
        file.create_dataset("a", (100, 128, 128), np.int16, chunks=(32, 32, 32))


def spectra():
    pathlib.Path("spectra").mkdir()
    for n in range(100):
        np.save(f"spectra/{n}.npy", np.ones(8, np.float32))


def shop():
    with contextlib.closing(sqlite3.connect("shop.db")) as db, db:
        db.execute("CREATE TABLE sales (id INTEGER PRIMARY KEY, city TEXT, price REAL)")
        db.executemany("INSERT INTO sales VALUES (?, 'Oslo', ?)", [(n, n / 2) for n in range(100)])


WRITERS = {
    "photos/": photos,
    "coco/": coco,
    "passengers.csv": tables,
    "reviews/": reviews,
    "imagenet/": imagenet,
    "web/": texts,
    "words": words,
    "kinetics.csv": videos,
    "scans.h5": scans,
    "spectra/": spectra,
    "shop.db": shop,
}
