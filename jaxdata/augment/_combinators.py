"""Ops made of other ops."""

import contextlib
import functools
import inspect
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxdata._image_fields import DECLARED, Declared, Kind, Pairs, replaced, shape_of
from jaxdata.augment import _check, _random, _views
from jaxdata.augment._check import BadType, BadValue, Numbers, describe
from jaxdata.augment._op import Example, Lifted, Step, scoped

Names = str | Sequence[str]
FlipPairs = Sequence[Sequence[int]]

# Makes `jit` trace a function anew when the fields are declared otherwise.
_TRACED_WITH = jax.make_user_context()
_RULE = "Whichever is chosen, the result must have the same fields, shapes and dtypes"


@scoped
def chain(*fns: Callable[..., Any]) -> Step:
    """Makes one `(key, x)` function that applies `fns` in order.

    A step is called as `fn(key, x)`, with a key of its own, if its first parameter is named `key`,
    and else as `fn(x)`. Bind other arguments by name, with `functools.partial`. Adding a step that
    takes no key leaves the others' keys alone.

    >>> from jaxdata.augment import flip_left_right, random_crop, to_float
    >>> distort = chain(functools.partial(random_crop, size=(2, 2)), flip_left_right, to_float)
    >>> distort(jax.random.key(0), jnp.full((4, 4), 255, jnp.uint8)).tolist(), distort.__name__
    ([[1.0, 1.0], [1.0, 1.0]], 'chain(random_crop, flip_left_right, to_float)')
    """
    steps = [(fn, _takes_key(fn)) for fn in fns]

    def chained(key: jax.Array, x: Example) -> Example:
        drawn = itertools.count()
        for fn, takes_key in steps:
            x = fn(_random.derive(key, f"chain {next(drawn)}"), x) if takes_key else fn(x)
        return x

    return _named(chained, "chain", fns)


@scoped
def with_probability(fn: Callable[..., Any], p: ArrayLike) -> Step:
    """Makes a `(key, x)` function that applies `fn` with probability `p`, and else returns `x`.

    `fn` is a step, as in `chain`, which must keep every shape and dtype.

    >>> from jaxdata.augment import invert
    >>> with_probability(invert, 1)(jax.random.key(0), jnp.array([[0.25]])).tolist()
    [[0.75]]
    """
    steps, names = [lambda _, x: x, *_keyed([fn])], ["leaving x as it is", _name(fn)]
    _check.amount("p", p, within=_check.UNIT)

    def sometimes(key: jax.Array, x: Example) -> Example:
        chosen = _random.chance(key, "with probability", p).astype(jnp.int32)
        return _choose(chosen, steps, names, _random.derive(key, "if chosen"), x)

    return _named(sometimes, "with_probability", [fn])


@scoped
def one_of(*fns: Callable[..., Any], weights: Numbers | None = None) -> Step:
    """Makes a `(key, x)` function that applies one of `fns`. Under `vmap`, all are computed.

    They are steps, as in `chain`, whose results must agree in every shape and dtype. `weights` has
    a number of 0 or more for each. They need not sum to 1, and are equal by default.

    >>> from jaxdata.augment import flip_left_right, invert
    >>> pick = one_of(flip_left_right, invert, weights=(1, 0))
    >>> pick(jax.random.key(0), jnp.array([[1, 2]], jnp.uint8)).tolist()
    [[2, 1]]
    """
    steps, form = _keyed(fns), "one number for each step"
    given = _check.numbers("weights", [1] * len(fns) if weights is None else weights)
    _check.shaped("weights", given, (len(fns),), form, within=_check.NOT_NEGATIVE)
    if (values := _check.known(given)) is not None and not values.any():
        raise BadValue("the weights are all 0. Give some step a weight above 0.")

    def picked(key: jax.Array, x: Example) -> Example:
        ends = jnp.stack(list(itertools.accumulate(jnp.asarray(given, jnp.float32))))
        index = (_random.fractions(key, "one of", ()) * ends[-1] > ends[:-1]).sum()
        return _choose(index, steps, list(map(_name, fns)), _random.derive(key, "the one"), x)

    return _named(picked, "one_of", fns)


@scoped
def views(*fns: Callable[..., Any]) -> Step:
    """Makes a `(key, x)` function that returns a tuple: each of `fns` applied to the same `x`.

    Each step gets a key of its own, so `views(fn, fn)` gives two independent views. They may differ
    in size. Steps that do the same work are compiled once, whether or not they are the same object.

    >>> from jaxdata.augment import invert, transpose
    >>> [view.shape for view in views(transpose, invert)(jax.random.key(0), jnp.ones((1, 2)))]
    [(2, 1), (1, 2)]
    """
    steps = _keyed(fns)

    def viewed(key: jax.Array, x: Example) -> tuple[Example, ...]:
        keys = [_random.derive(key, f"view {i}") for i in range(len(steps))]
        return _views.apply_each(steps, keys, x)

    return _named(viewed, "views", fns)


@scoped
def per_example(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Makes a function of a batch that applies `fn` to each of its rows, with a key of their own.

    It is for maps after `padded_batch`, `batch_by` or buckets, which give the examples one shape.
    `fn` is a step, as in `chain`, and the result takes a key if it does.

    >>> from jaxdata.augment import flip_up_down
    >>> per_example(flip_up_down)(jnp.array([[[1], [2]], [[3], [4]]]))[..., 0].tolist()
    [[2, 1], [4, 3]]
    """
    (step,) = _keyed([fn])

    def each(key: jax.Array, x: Example) -> Example:
        rows = Lifted(step, x, takes=is_numeric, gives=lambda _: True)
        shapes = [array.shape for array in rows.inputs.values()]
        if len({shape[:1] for shape in shapes}) != 1 or () in shapes:
            raise BadValue(
                "expected a batch, whose arrays all have one number of rows, but got the shapes "
                f"{shapes}. Put the map after the batching."
            )
        return rows.result(jax.vmap(rows)(rows.inputs, jax.random.split(key, shapes[0][0])))

    return _named(each if step is fn else lambda x: each(jax.random.key(0), x), "per_example", [fn])


@scoped
def with_fields(
    fn: Callable[..., Any],
    *,
    images: Names = (),
    masks: Names = (),
    boxes: Names = (),
    keypoints: Names = (),
    flip_pairs: FlipPairs | Mapping[str, FlipPairs] | None = None,
    keep: Names = (),
) -> Callable[..., Any]:
    """Makes a function like `fn`, in which geometry moves further fields, or leaves them alone.

    It holds for every op that `fn` calls, and for the decoders of `jaxdata.io`. A nested field is
    named as "faces/bbox".

    Args:
        fn: An op, a chain, or a function of your own. The result takes the same arguments.
        images: Resampled and filled as "image" is. Colour ops leave them alone.
        masks: Sampled nearest: (H, W), (H, W, C), or (N, H, W) with one for each object.
        boxes, keypoints: Moved as the fields of those names are, with flags in `<name>_valid`.
        flip_pairs: The joints that change places in a mirror image, such as `[(1, 2), (3, 4)]`,
            or `[]` if none do. For fields with different joints, a dict of those by name.
        keep: Left as they are, whatever their names and shapes. A dict's name covers its fields.

    >>> from jaxdata.augment import flip_left_right
    >>> flip = with_fields(flip_left_right, images=["target"])
    >>> flip({"image": np.uint8([[1, 2]]), "target": np.uint8([[3, 4]])})["target"].tolist()
    [[4, 3]]
    """
    if not callable(fn):
        raise BadType(f"fn must be a function, but is {describe(fn)}. Join steps with chain.")
    kinds: dict[str, Kind] = {}
    for kind, given in zip(Kind, (images, masks, boxes, keypoints, keep), strict=True):
        names = [given] if isinstance(given, str) else given
        if not isinstance(names, list | tuple | set) or not all(isinstance(n, str) for n in names):
            raise BadType(
                f"{kind.value} must be a list of fields' names, but is {describe(given)}."
            )
        for name in sorted(names):
            if kinds.setdefault(name, kind) is not kind:
                raise BadValue(f"{name!r} is in both {kinds[name].value} and {kind.value}.")
    if kinds.pop("image", Kind.IMAGE) is not Kind.IMAGE:
        raise BadValue("'image' is the field that ops work on, so it is always moved as an image.")
    by_name: Any = flip_pairs if isinstance(flip_pairs, Mapping) else {None: flip_pairs}
    pairs = tuple((name, _pairs(each)) for name, each in by_name.items() if each is not None)

    def declaring(*args: Any, **kwargs: Any) -> Any:
        outer = DECLARED.get()
        token = DECLARED.set(Declared((*outer.kinds, *kinds.items()), outer.flip_pairs + pairs))
        try:
            with _TRACED_WITH(DECLARED.get()):
                return fn(*args, **kwargs)
        finally:
            DECLARED.reset(token)

    declaring.__name__ = f"with_fields({_name(fn)})"
    with contextlib.suppress(TypeError, ValueError):  # Some built-in functions have no signature.
        vars(declaring)["__signature__"] = inspect.signature(fn)
    return declaring


def _pairs(given: Any) -> Pairs:
    try:
        pairs = np.asarray(given)
    except ValueError:
        pairs = np.array(None)
    if pairs.size and (pairs.shape[1:] != (2,) or pairs.dtype.kind not in "iu" or pairs.min() < 0):
        raise BadValue(
            "flip_pairs must be pairs of joints' numbers from 0, such as [(1, 2), (3, 4)], but is "
            f"{describe(given)}."
        )
    distinct = sorted({(min(pair), max(pair)) for pair in pairs.reshape(-1, 2).tolist()})
    joints = [joint for pair in distinct for joint in set(pair)]
    if twice := [joint for joint in joints if joints.count(joint) > 1]:
        raise BadValue(f"flip_pairs has joint {twice[0]} in two pairs. Each has one mirror image.")
    return tuple(distinct)


def is_numeric(leaf: Any) -> bool:
    is_text = isinstance(leaf, np.ndarray) and leaf.dtype.kind in "OSUT"
    return isinstance(leaf, jax.Array | np.ndarray) and not is_text


def _named(combined: Any, name: str, fns: Sequence[Callable[..., Any]]) -> Step:
    combined.__name__ = combined.__qualname__ = f"{name}({', '.join(map(_name, fns))})"
    return scoped(combined)


def _name(fn: Callable[..., Any]) -> str:
    while isinstance(fn, functools.partial):
        fn = fn.func
    return getattr(fn, "__name__", type(fn).__name__)


def _keyed(fns: Sequence[Callable[..., Any]]) -> list[Step]:
    if not fns:
        raise BadValue("there are no steps. Pass one function or more.")
    return [fn if _takes_key(fn) else functools.partial(_without_key, fn) for fn in fns]


def _without_key(fn: Callable[..., Any], _: jax.Array, x: Example) -> Example:
    return fn(x)


def _takes_key(fn: Callable[..., Any]) -> bool:
    """Whether `fn` is random. Raises if it could not be called as a step."""
    if not callable(fn):
        raise BadType(
            f"each step must be a function, but one is {describe(fn)}. Pass them one by one and "
            "uncalled: chain(random_flip_left_right, to_float), or chain(*steps)."
        )
    try:
        signature = inspect.signature(fn)
    except (TypeError, ValueError):  # Some built-in functions have no signature.
        return False
    takes_key = next(iter(signature.parameters), None) == "key"
    arguments = ("key", "x") if takes_key else ("x",)
    try:
        signature.bind(*arguments)
    except TypeError as error:
        raise BadType(
            f"cannot call {_name(fn)}({', '.join(arguments)}): {error}. A random step's first "
            "parameter must be named `key`, and other arguments must be bound by name, as in "
            "functools.partial(random_crop, size=(24, 24))."
        ) from None
    return takes_key


def _choose(index: jax.Array, steps: list[Any], names: list[str], key: Any, x: Example) -> Example:
    """`steps[index](key, x)`. What every step passes through may be anything, even text."""
    if len(steps) == 1:
        return steps[0](key, x)
    lifted = [Lifted(step, x) for step in steps]
    outlines = [each.result(jax.eval_shape(each, {}, key)) for each in lifted]
    # A crop adds flags and makes arrays of lists. Steps that do not are brought into line.
    template = functools.reduce(_conformed, outlines)
    outlines = [_conformed(outline, template) for outline in outlines]
    for name, outline in zip(names[1:], outlines[1:], strict=True):
        _check_alike(outlines[0], outline, names[0], name)
    leaves, structure = jax.tree.flatten(outlines[0])
    by_leaf = zip(*map(jax.tree.leaves, outlines), strict=True)
    changing = [i for i, found in enumerate(by_leaf) if len(set(map(id, found))) > 1]

    def branch(step: Step) -> dict[int, jax.Array]:
        found = jax.tree.leaves(_conformed(step(key, x), template))
        return {i: jnp.asarray(found[i]) for i in changing}

    branches = [functools.partial(branch, step) for step in steps]
    chosen = jax.lax.switch(index, branches) if _check.is_traced(index) else branches[int(index)]()
    return structure.unflatten(chosen.get(i, leaf) for i, leaf in enumerate(leaves))


def _conformed(x: Example, template: Example) -> Example:
    """`x` with the arrays and flags of `template`, as a step that loses nothing would give them."""
    if not isinstance(x, Mapping) or not isinstance(template, Mapping):
        return x
    changes = {}
    for name, wanted in template.items():
        value = x.get(name)
        if isinstance(value, list | tuple) and hasattr(wanted, "shape"):
            value = changes[name] = jnp.asarray(value)
        if isinstance(value, Mapping):
            changes[name] = _conformed(value, wanted)
        elif str(name).endswith("_valid") and name[:-6] in template and wanted is not None:
            changes[name] = _widened(value, shape_of(wanted))
    return replaced(x, changes)


def _widened(flags: Any, shape: tuple[int, ...]) -> Any:
    """All true if there are no flags. One for each person, from `pad_to`, goes to each joint."""
    if flags is None:
        return jnp.ones(shape, bool)
    if len(shape) != 2 or shape_of(flags) != shape[:1]:
        return flags
    if isinstance(flags, jax.ShapeDtypeStruct):
        return jax.ShapeDtypeStruct(shape, flags.dtype)
    return jnp.broadcast_to(jnp.asarray(flags)[:, None], shape)


def _check_alike(first: Example, second: Example, first_name: str, second_name: str) -> None:
    structures = jax.tree.structure(first), jax.tree.structure(second)
    if structures[0] != structures[1]:
        raise BadValue(
            f"{first_name} gives {structures[0]}, but {second_name} gives {structures[1]}. {_RULE}."
        )
    pairs = zip(jax.tree.leaves_with_path(first), jax.tree.leaves(second), strict=True)
    for (path, ours), theirs in pairs:
        if ours is not theirs and _spec(ours) != _spec(theirs):
            where = f" in {jax.tree_util.keystr(path)}" if path else ""
            raise BadValue(
                f"{first_name} gives {describe(_spec(ours))}{where}, but {second_name} gives "
                f"{describe(_spec(theirs))}. {_RULE}: resize or convert in each, or afterwards."
            )


def _spec(leaf: Any) -> jax.ShapeDtypeStruct:
    kind = leaf if isinstance(leaf, jax.ShapeDtypeStruct) else jax.typeof(leaf)
    return jax.ShapeDtypeStruct(kind.shape, kind.dtype)
