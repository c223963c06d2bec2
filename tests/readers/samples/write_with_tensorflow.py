"""Writes the TFRecord files of this folder. It needs TensorFlow."""

import pathlib

if __name__ == "__main__":
    import tensorflow as tf

    for name, compression in {"plain": "", "gzip": "GZIP", "zlib": "ZLIB"}.items():
        path = pathlib.Path(__file__).with_name(f"{name}.tfrecord")
        with tf.io.TFRecordWriter(str(path), compression) as writer:
            for i in range(4):
                example = tf.train.Example()
                feature = example.features.feature
                feature["id"].int64_list.value.append(-(2**62) + i)
                feature["text"].bytes_list.value.append("é".encode() * i + b"\0")
                feature["box"].float_list.value.extend([i, 0.5, -0.25])
                feature["tokens"].int64_list.value.extend(range(i))
                if i == 2:
                    feature["rare"].bytes_list.value.extend([b"x", b""])
                writer.write(example.SerializeToString(deterministic=True))
