"""Who is measured, on which recipes, and where their work is known to differ."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from benchmarks.compare.workloads import Workload


@dataclasses.dataclass(frozen=True)
class Loader:
    name: str
    family: str
    """What `--loaders` and `--python` call it. A family shares an environment."""
    side: str
    """Its module in `sides`."""
    recipes: tuple[str, ...]
    role: str = "peer"
    """Only "ours" is held to targets, and only a "peer" can be the fastest peer. The others are
    a "variant" of ours, a "baseline" (another version of either) and a "reference"."""
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    remarks: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """By recipe."""
    python: str | None = None
    """In place of the family's interpreter."""

    def runs(self, workload: Workload) -> bool:
        if workload.consumer == "scan":
            return self.role == "ours" or self.side == "by_hand"
        if workload.consumer == "epochs":
            return self.role == "ours"
        return workload.recipe in self.recipes


_SMALL = ("mnist", "cifar")
_OTHERS = ("cifar_filtered", "tfds", "pack", "transfer")
_PHOTOS = ("jpeg", "imagenet")
_CACHED = ("jpeg_cached", "imagenet_cached")
_POLICIES = ("randaugment", "imagenet_policy")
_TF_JPEG = "does not antialias, and uses the fast inverse DCT"
_TF_WINDOWS = "draws windows with `sample_distorted_bounding_box`"
_GATHER = "gather and cast alone"

LOADERS = (
    Loader(
        *("jaxdata", "jaxdata", "ours"),
        (*_SMALL, *_PHOTOS, *_CACHED, *_POLICIES, *_OTHERS),
        role="ours",
        remarks={"pack": "delivers NumPy, as Grain does", "tfds": "reads TFRecord"},
    ),
    Loader(
        *("jaxdata, host=False", "jaxdata", "ours", ("imagenet", "imagenet_cached"), "variant"),
        options={"host": False},
        remarks={
            "imagenet": "decodes on a GPU with the extra `nvjpeg`, and else only resizes there"
        },
    ),
    Loader("jaxdata, ArrayRecord", "jaxdata", "ours", ("tfds",), "variant", {"array_record": True}),
    Loader("jaxdata, not resident", "jaxdata", "ours", ("tfds",), "variant", {"resident": False}),
    Loader("jaxdata, as a stream", "jaxdata", "ours", ("pack",), "variant", {"stream": True}),
    Loader(
        *("jaxdata, not filtered", "jaxdata", "ours", ("cifar_filtered",), "variant"),
        options={"filter": False},
        remarks={"cifar_filtered": "is the `cifar` workload, run in the same rounds"},
    ),
    Loader(
        *("tf.data", "tf.data", "tf_data", (*_SMALL, *_PHOTOS, *_CACHED)),
        remarks={
            **dict.fromkeys(("jpeg", "jpeg_cached"), _TF_JPEG),
            **dict.fromkeys(("imagenet", "imagenet_cached"), f"{_TF_JPEG}; {_TF_WINDOWS}"),
        },
    ),
    Loader(
        *("tf.data, equal work", "tf.data", "tf_data", _PHOTOS),
        options={"exact": True},
        remarks=dict.fromkeys(_PHOTOS, "antialiases, and uses the accurate inverse DCT"),
    ),
    Loader("tf.data, vectorised", "tf.data", "tf_data", _SMALL, options={"vectorised": True}),
    Loader(
        *("tf.data, not cached", "tf.data", "tf_data", _CACHED, "reference"),
        options={"cache": False},
        remarks={
            name: f"is the `{name.removesuffix('_cached')}` workload, run in the same rounds"
            for name in _CACHED
        },
    ),
    Loader("Grain", "grain", "grain_dataset", (*_SMALL, *_PHOTOS, "pack")),
    Loader("torch", "torch", "torch_loader", (*_SMALL, *_PHOTOS, *_POLICIES)),
    Loader(
        *("DALI", "dali", "dali", (*_SMALL, *_PHOTOS, "randaugment")),
        remarks={
            "cifar": "turns contrast about mid-grey, not about each channel's mean",
            "randaugment": "has its own list of ops and strengths",
        },
    ),
    Loader(
        *("tfds.data_source", "tfds", "tfds_source", ("tfds",)),
        remarks={"tfds": "reads ArrayRecord, and decodes with OpenCV where that is installed"},
    ),
    Loader(
        *("by hand", "by-hand", "by_hand", (*_SMALL, *_POLICIES, "imagenet", "jpeg_cached")),
        role="reference",
        remarks=dict.fromkeys(_POLICIES, "calls jaxdata's ops"),
    ),
    Loader(
        *("limit", "limit", "limit"),
        (*_SMALL, *_PHOTOS, *_POLICIES, "jpeg_cached", "transfer"),
        role="reference",
        remarks={
            **dict.fromkeys((*_SMALL, *_POLICIES, "jpeg_cached"), _GATHER),
            "jpeg": "decoding alone, at the smallest scale that covers 224x224",
            "imagenet": "decoding alone, as for `jpeg`; decoding only a window can beat it",
            "transfer": "`jax.device_put` alone",
        },
    ),
)
FAMILIES = tuple(dict.fromkeys(loader.family for loader in LOADERS))
