"""Compiles the recipes for 8 H100s, with no GPU present, and reports what the programs hold.

    pip install ".[cuda13]" && python benchmarks/compile_for_h100.py

Nothing runs, so there are no times. It exits with an error if work on single examples has a
collective or a loop over them, or if crops or ImageNet's recipe with RandAugment need 1 GB of
temporaries.
"""

import dataclasses
import re
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.experimental import topologies

from jaxdata import augment
from jaxdata._device.program import read_canvas
from jaxdata._verbs.resampling import Resampling

DEVICES = 8
ROWS_ON_A_DEVICE = 256
H100_SXM = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 12 }
runtime_version { major: 13 }
gpu_device_info {
  cuda_compute_capability { major: 9 }
  core_count: 132
  fpus_per_core: 128
  clock_rate_ghz: 1.98
  threads_per_block_limit: 1024
  threads_per_core_limit: 2048
  threads_per_warp: 32
  registers_per_block_limit: 65536
  registers_per_core_limit: 65536
  shared_memory_per_block: 49152
  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  block_dim_limit_x: 2147483647
  block_dim_limit_y: 65535
  block_dim_limit_z: 65535
  l2_cache_size: 52428800
  memory_bandwidth: 3352000000000
  device_memory_size: 84825604096
}
"""
KERNELS = "fusion|custom-call|copy|sort|scatter|reduce-window"
COLLECTIVES = "all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter"


@dataclasses.dataclass(frozen=True)
class Recipe:
    name: str
    side: int
    step: Callable[..., Any]
    after_batch: Callable[..., Any] | None = None
    annotated: bool = False
    loops: int = 0
    """Those over views."""
    most_megabytes: float = np.inf


def mixing(mix: Callable[..., Any]) -> Callable[..., Any]:
    return partial(mix, num_classes=1000)


RAND = partial(augment.imagenet_train, policy=augment.rand_augment)
RECIPES = [
    Recipe("cifar_train", 32, augment.cifar_train),
    Recipe(
        "cifar_train, RandAugment", 32, partial(augment.cifar_train, policy=augment.rand_augment)
    ),
    Recipe("imagenet_eval", 320, augment.chain(augment.imagenet_eval)),
    Recipe("imagenet_train", 256, augment.imagenet_train),
    Recipe("imagenet_train, RandAugment", 256, RAND, most_megabytes=1000),
    Recipe("the same, with a mask and boxes", 256, RAND, annotated=True),
    Recipe("simclr_views", 256, augment.simclr_views, loops=1),
    Recipe("imagenet_train, then MixUp", 256, augment.imagenet_train, mixing(augment.mixup)),
    Recipe("imagenet_train, then CutMix", 256, augment.imagenet_train, mixing(augment.cutmix)),
]


@dataclasses.dataclass(frozen=True)
class Crops:
    """The program of `decode_random_crops(host=False)`, a flip and `to_float`."""

    name: str
    views: list[Resampling]
    resident: bool = True


# The steps are those that the verb chooses below `decode_images(short_side=256)`, and for files.
CROP = Resampling((224, 224), 101 / 64)
CROPS = [
    Crops("crops of a cache, bilinear", [CROP]),
    Crops("the same, bicubic", [CROP._replace(method="bicubic")]),
    Crops("the same, Lanczos", [CROP._replace(method="lanczos")]),
    Crops("2 views of 224 and 8 of 96", 2 * [CROP] + 8 * [Resampling((96, 96), 234 / 64)]),
    Crops("crops of files, bilinear", [CROP._replace(step=147 / 64)], resident=False),
]
PAGES = 480, 1 << 24


def split_rows(mesh: jax.sharding.Mesh, dtype: Any, *shape: int) -> jax.ShapeDtypeStruct:
    split = jax.NamedSharding(mesh, jax.P("data"))
    return jax.ShapeDtypeStruct((DEVICES * ROWS_ON_A_DEVICE, *shape), dtype, sharding=split)


def compile_crops(crops: Crops, mesh: jax.sharding.Mesh) -> Any:
    def example(table: jax.Array, key: jax.Array, views: list[Any]) -> list[jax.Array]:
        images = []
        for view, (given, geometry) in zip(crops.views, views, strict=True):
            canvas = read_canvas(table, given, (*view.canvas, 3)) if crops.resident else given
            flipped = augment.random_flip_left_right(key, view.resample(canvas, geometry))
            images.append(augment.to_float(flipped))
        return images

    rows = partial(split_rows, mesh)
    table = jax.ShapeDtypeStruct(PAGES, np.uint8, sharding=jax.NamedSharding(mesh, jax.P()))
    given = [
        rows(np.uint32, 3) if crops.resident else rows(np.uint8, *v.canvas, 3) for v in crops.views
    ]
    views = [(each, rows(np.float32, 2, 6)) for each in given]
    program = jax.jit(jax.vmap(example, (None, 0, 0)), out_shardings=given[0].sharding)
    return program.lower(table, rows(np.uint32, 2), views).compile()


def compile_recipe(recipe: Recipe, mesh: jax.sharding.Mesh) -> Any:
    split, rows = jax.NamedSharding(mesh, jax.P("data")), partial(split_rows, mesh)

    def program(keys: jax.Array, batch_key: jax.Array, batch: dict[str, jax.Array]) -> Any:
        batch = jax.vmap(recipe.step)(keys, batch)
        return recipe.after_batch(batch_key, batch) if recipe.after_batch else batch

    frame = recipe.side, recipe.side
    batch = {"image": rows(np.uint8, *frame, 3), "label": rows(np.int32)}
    if recipe.annotated:
        batch |= {"mask": rows(np.uint8, *frame), "boxes": rows(np.float32, 100, 4)}
    batch_key = jax.ShapeDtypeStruct((2,), np.uint32, sharding=jax.NamedSharding(mesh, jax.P()))
    lowered = jax.jit(program, out_shardings=split).lower(rows(np.uint32, 2), batch_key, batch)
    return lowered.compile()


def count(operations: str, text: str) -> int:
    return len(re.findall(rf" (?:{operations})(?:-start)?\(", text))


def report(name: str, given: str, compiled: Any) -> tuple[int, int, float]:
    """Prints a row of the table, and returns its last three numbers."""
    text = compiled.as_text()
    kernels = count(KERNELS, text[text.index("\nENTRY ") :])
    loops, collectives = count("while", text), count(COLLECTIVES, text)
    megabytes = compiled.memory_analysis().temp_size_in_bytes / 1e6
    cells = name, given, kernels, loops, collectives, f"{megabytes:.1f}"
    print("|", *[f"{cell} |" for cell in cells], flush=True)
    return loops, collectives, megabytes


def main() -> None:
    jax.config.update("jax_platforms", "cpu")
    topology = topologies.get_topology_desc(
        "h100", "cuda", target_config=H100_SXM, topology=f"1x1x{DEVICES}"
    )
    mesh = jax.sharding.Mesh(topology.devices, ("data",))
    print(f"JAX {jax.__version__}, {DEVICES} H100s, {ROWS_ON_A_DEVICE} images on each\n")
    print("| Recipe | Input | Kernels | Loops | Collectives | Temporaries, MB a device |")
    print("|---|---|--:|--:|--:|--:|")
    failures = []
    for crops in CROPS:
        given = "8 GB, resident" if crops.resident else "{}x{}".format(*crops.views[0].canvas)
        loops, collectives, megabytes = report(crops.name, given, compile_crops(crops, mesh))
        if loops or collectives or megabytes >= 1000:
            failures.append(crops.name)
    for recipe in RECIPES:
        given, compiled = f"{recipe.side}x{recipe.side}", compile_recipe(recipe, mesh)
        loops, collectives, megabytes = report(recipe.name, given, compiled)
        crosses = collectives and not recipe.after_batch
        if loops > recipe.loops or crosses or megabytes >= recipe.most_megabytes:
            failures.append(recipe.name)
    if failures:
        sys.exit(f"Over its limits: {'; '.join(failures)}")


if __name__ == "__main__":
    main()
