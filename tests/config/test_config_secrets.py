"""A secret reaches neither a saved config nor an error."""

import pathlib

import pytest

import jaxdata as jd

OPTIONS = {
    "key": "SECRET-1",
    "pin": 987654,
    "anon": False,
    "headers": {"Authorization": "Bearer SECRET-2"},
    "client_kwargs": {"endpoint_url": "http://me:SECRET-3@127.0.0.1:9", "token": "SECRET-4"},
}


URL = "https://me:SECRET-5@127.0.0.1:9/a.bin?X-Amz-Signature=SECRET-6"


def reader(pattern: str | pathlib.Path, storage_options=None):
    assert (pattern, storage_options) == (URL, OPTIONS)
    return jd.Dataset.range(3)


def config(**more):
    step = {"pattern": URL, "dtype": "uint16", "storage_options": OPTIONS} | more
    return {"datasets": {"train": [{"read_tokens": step}]}}


def test_a_saved_config_says_where_the_store_is_and_no_more(tmp_path):
    step = {"test_config_secrets:reader": {"pattern": URL, "storage_options": OPTIONS}}
    datasets = jd.from_config({"datasets": {"train": [step]}})
    assert datasets.resolved()["datasets"]["train"][0]["test_config_secrets:reader"] == {
        "pattern": "https://127.0.0.1:9/a.bin",
        "storage_options": {"anon": False, "client_kwargs": {"endpoint_url": "http://127.0.0.1:9"}},
    }
    datasets.save(tmp_path / "saved.yaml")
    assert "SECRET" not in (tmp_path / "saved.yaml").read_text()


@pytest.mark.parametrize(
    ("more", "overrides", "words"),
    [
        ({"storage_options": "SECRET-6"}, [], "must be a mapping"),
        ({"pattern": {"a": "https://127.0.0.1:9/a?token=SECRET-7"}}, [], "pattern of read_tokens"),
        ({"dtype": [{"storage_options": OPTIONS}]}, ["train.0.dtype.0.x.y=1"], "matches nothing"),
        ({}, ["test.0.storage_options.secret=SECRET-8"], "matches nothing"),
        ({}, ["token=SECRET-9"], "matches nothing"),
        ({}, ["test.0.pattern=https://me:SECRET-0@127.0.0.1:9/a"], "matches nothing"),
    ],
)
def test_an_error_shows_no_secret(more, overrides, words):
    with pytest.raises(ValueError, match=words) as raised:
        jd.from_config(config(**more), overrides)
    assert "SECRET" not in str(raised.value)
