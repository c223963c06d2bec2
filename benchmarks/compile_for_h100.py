"""Compiles the recipes for 8 H100s, with no GPU present, and reports what the programs hold.

    pip install ".[cuda13]" && python benchmarks/compile_for_h100.py

Nothing runs, so there are no times. It exits with an error if work on single examples has a
collective or a loop over them, or if ImageNet's recipe with RandAugment needs 1 GB of temporaries.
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


def compile_recipe(recipe: Recipe, mesh: jax.sharding.Mesh) -> Any:
    split = jax.NamedSharding(mesh, jax.P("data"))

    def rows(dtype: Any, *shape: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((DEVICES * ROWS_ON_A_DEVICE, *shape), dtype, sharding=split)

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
    for recipe in RECIPES:
        compiled = compile_recipe(recipe, mesh)
        text = compiled.as_text()
        kernels = count(KERNELS, text[text.index("\nENTRY ") :])
        loops, collectives = count("while", text), count(COLLECTIVES, text)
        megabytes = compiled.memory_analysis().temp_size_in_bytes / 1e6
        cells = recipe.name, f"{recipe.side}x{recipe.side}", kernels, loops, collectives
        print("|", *[f"{cell} |" for cell in cells], f"{megabytes:.1f} |", flush=True)
        crosses = collectives and not recipe.after_batch
        if loops > recipe.loops or crosses or megabytes >= recipe.most_megabytes:
            failures.append(recipe.name)
    if failures:
        sys.exit(f"Over its limits: {'; '.join(failures)}")


if __name__ == "__main__":
    main()
