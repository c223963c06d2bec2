"""Makes a chunk of elements from fetched inputs, with one compiled program.

The route's expression is evaluated once on `Value`s, which stand for arrays. That shows what a
device needs: a field that is dropped is never gathered, narrowed or sent, and one that only passes
through can stay on the host with its 64 bits. What is left runs under `jit` and `vmap`.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxdata._device import compiling, coordinates, cpu, nvjpeg, ragged, sharding, tracing
from jaxdata._device.cpu import Arrays
from jaxdata._device.hosts import LocalRows, own_rows
from jaxdata._device.sharding import Target
from jaxdata._device.tracing import Graph, Operation, Value
from jaxdata._elements import buffers, columns, narrowing, trees
from jaxdata._elements.columns import Columns, LazyGather, Ragged
from jaxdata._elements.pages import Canvases
from jaxdata._elements.trees import Spec, Tree, TreeDef
from jaxdata._threads.pool import Settings
from jaxdata._threads.stats import Stats
from jaxdata._verbs import route
from jaxdata.augment._backends import SHARDED

# Smaller arguments go in with the call, which saves a dispatch.
_LEAST_SENT_BYTES = 1 << 16

Item = tuple[Tree, Tree]
"""An element, and the text that was kept out of it."""


class Launch(NamedTuple):
    """A chunk that the consumer's thread has to finish.

    Only that thread may run a program for several devices, since collectives from two threads can
    pair up wrongly.
    """

    dispatch: Callable[[], Callable[[], list[Item]]]
    """Returns at once. What it gives waits for the devices only if a map checks values."""
    local_rows: str
    """The shapes of the rows that only this process has seen."""

    def run(self) -> list[Item]:
        return self.dispatch()()

    def dispatched(self) -> "Launch":
        collect = self.dispatch()
        return Launch(lambda: collect, "")


Chunk = list[Item] | Launch


def to_chunk(expr: route.Expr, count: int, target: Target, stats: Stats, *inputs: Tree) -> Chunk:
    """The first `count` elements, as they are delivered."""
    leaves, treedef = jax.tree.flatten(inputs)
    if program := find(expr, leaves, treedef, target, stats):
        return program.elements(leaves, count, stats)
    if any(isinstance(leaf, LocalRows) for leaf in leaves):
        raise ValueError(
            "Examples differ in shape, so no process can know the shape of the global batch. "
            "Give them one shape on the host, with a resize or pad_to, or use padded_batch."
        )
    whole = to_columns(expr, count, stats, *inputs)
    items: list[Item] = []
    for index in range(count):
        chunk = to_chunk(route.Input(0), 1, target, stats, ragged.one_row(whole, (index,)))
        assert isinstance(chunk, list)
        items += chunk
    return items


def to_columns(
    expr: route.Expr, count: int, stats: Stats, *inputs: Tree, lazy: bool = False
) -> Columns:
    """The elements as host columns. The inputs have `count` elements.

    With `lazy`, a `LazyGather` that only passes through comes out as it went in.
    """
    leaves, treedef = jax.tree.flatten(inputs)
    if program := find(expr, leaves, treedef, sharding.HOST, stats):
        made = program.columns(leaves, count, stats)
        return program.treedef.unflatten(made if lazy else map(_on_host, made))
    whole = columns.gathered(inputs)
    return ragged.evaluate(expr, whole, lambda alone, *row: to_columns(alone, 1, stats, *row))


def find(
    expr: route.Expr, leaves: Sequence[Any], treedef: TreeDef, target: Target, stats: Stats | None
) -> "Program | None":
    """The program for inputs like these, or None if they must be taken row by row.

    With no `stats` it is not compiled, and serves only as part of another program.
    """
    firsts: dict[int, int] = {}
    kinds = tuple(_kind(leaf, number, firsts) for number, leaf in enumerate(leaves))
    key = (expr, treedef, kinds, target, Settings.current(), stats is None)
    functions = route.functions(expr)

    def build() -> Program | None:
        graph = _graph_if_dense(expr, treedef, leaves, target.numpy)
        if graph is None:
            return None
        program = Program(graph, leaves, target, embedded=stats is None)
        if stats and program.computes:
            names = ", ".join(function.name for function in functions) or "the gather"
            with compiling.notice(f"one program for {names}"):
                stats.timed("compile_seconds", program.compile, leaves, stats)
        return program

    # A program lives as long as the Dataset whose map it runs.
    program = (functions[-1].programs if functions else compiling.recent(key)).get(key, build)
    if program and program.may_get_pixels:
        program.may_get_pixels = coordinates.check_inputs(expr, treedef.unflatten(leaves))
    return program


def _kind(leaf: Any, number: int, firsts: dict[int, int]) -> Any:
    """All that a program depends on in an input. `firsts` finds those that share their indices."""
    if isinstance(leaf, Ragged):
        return columns.spec_of(leaf)
    layout = leaf.share.layout if isinstance(leaf, LocalRows) else None
    if rows := _resident(leaf):
        first = firsts.setdefault(id(rows.indices), number)
        return leaf.shape, leaf.dtype, layout, rows.column.shape, first
    return leaf.shape, leaf.dtype, layout


def _resident(leaf: Any) -> Any:
    """The `LazyGather` of an input whose rows are on the devices, or None."""
    rows = own_rows(leaf)
    return rows if isinstance(rows, LazyGather) and rows.table is not None else None


def _on_host(leaf: Any) -> Any:
    if isinstance(leaf, LocalRows):
        return leaf.with_gaps()
    return columns.take(leaf.column, leaf.indices) if isinstance(leaf, LazyGather) else leaf


def _graph_if_dense(
    expr: route.Expr, treedef: TreeDef, leaves: Sequence[Any], to_host: bool
) -> Graph | None:
    """None if a ragged field is computed with, batched or sent to a device."""
    specs = [columns.spec_of(leaf) for leaf in leaves]
    uneven = {number for number, spec in enumerate(specs) if None in spec.shape}
    try:
        graph = tracing.graph(expr, treedef, specs)
    except Exception:
        if uneven:
            return None  # If the function is at fault, it fails again on a real row.
        raise
    passes = to_host and not route.has_batch(expr)
    return graph if passes or uneven.isdisjoint(value.leaf for value in graph.outputs) else None


class Program:
    """What to do with inputs of one structure, shape and dtype: gather, map and deliver.

    Attributes:
        computes: False if arrays only have to be sent, or stay where they are. Then it has no
            `layout` and no `form`.
        may_get_pixels: Whether inputs still have to be searched for coordinates in pixels.
    """

    def __init__(self, graph: Graph, leaves: Sequence[Any], target: Target, embedded: bool) -> None:
        self.treedef, self._target, self.may_get_pixels = graph.treedef, target, True
        self._chunk: int = leaves[0].shape[0]
        self._maps = [step.traced for step in graph.maps if step.traced]
        fields = dict(enumerate(graph.outputs))
        numeric = [i for i, value in fields.items() if trees.is_numeric(value.spec.dtype)]
        self._item = _item_maker(graph.treedef, numeric, target.arrays_only)
        # The device makes the fields at these positions. The others are leaves of the inputs.
        self._placed = [i for i in numeric if fields[i].leaf is None or not target.numpy]
        self._passed: dict[int, Any] = {i: fields[i].leaf for i in fields if i not in self._placed}
        outcomes = [value for step in graph.maps for value in _outcomes(step)]
        self._outputs = [fields[i] for i in self._placed] + outcomes
        wanted = target.resolve(graph.treedef.unflatten(map(_element_spec, graph.outputs)))
        self._wanted = [wanted[i] for i in self._placed] + [None] * len(outcomes)

        read = {*self._outputs, *(value for step in graph.maps for value in step.reads)}
        inputs = {value.leaf: value for value in read if value.leaf is not None}
        inputs = dict(sorted(inputs.items()))
        self._tables = [leaf for leaf in inputs if _resident(leaves[leaf])]
        self._local = {v: leaf for leaf, v in inputs.items() if isinstance(leaves[leaf], LocalRows)}
        self.computes = bool(graph.maps or self._tables or self._local or embedded)
        if not self.computes:
            return  # To ask for a device would start JAX's back end, which NumPy's users can spare.
        gathers = _gathers([inputs[leaf] for leaf in self._tables], leaves)
        self._steps = _interleaved(gathers, graph.maps)
        arguments = [value for leaf, value in inputs.items() if leaf not in self._tables]
        arguments += [gather.reads[0] for gather in gathers]

        written = [*map(_element_spec, self._outputs)]
        self.layout = sharding.DeviceLayout(written, self._wanted, target.across_hosts)
        self._arguments = {value: self._argument_layout(value, leaves) for value in arguments}
        self.form = cpu.Form()
        if self.layout.is_one_cpu:
            largest = max((value.spec.nbytes for value in read), default=0)
            home = self.layout.everywhere
            self.form = cpu.choose(self._steps, largest, self._chunk, written, home, target.numpy)
        self._width = self.form.width or self._chunk
        self._compiled: Any = None

    def _argument_layout(self, value: Any, leaves: Sequence[Any]) -> Any:
        if value.leaf in self._local.values():
            return leaves[value.leaf].share.layout
        own = self._wanted[self._outputs.index(value)] if value in self._outputs else None
        shape = value.spec.shape[1:-1] if value.holds == "keys" else value.spec.shape[1:]
        return self.layout.rows(shape, own)

    def describe(self) -> str:
        if not self.computes:
            return "none; arrays are sent as they are"
        names = ["gather"] * bool(self._tables) + [traced.name for traced in self._maps]
        return f"{' + '.join(names)}; {self.form.description}"

    def compile(self, leaves: Sequence[Any], stats: Stats) -> None:
        try:
            self._compiled = self._compile(leaves, stats)
        except Exception as error:
            if not self.form.loops:
                raise
            self.form = self.form.without_kernel(error)
            self._compiled = self._compile(leaves, stats)

    def _compile(self, leaves: Sequence[Any], stats: Stats) -> Any:
        def jaxdata_batches(tables: Arrays, arrays: Arrays, blanks: dict[int, jax.Array]) -> Any:
            """For each output its whole column, or else an array for each element."""
            alone = self.form.width == 1
            arrays = [array[0] for array in arrays] if alone else arrays
            made = self._evaluate(
                tables, arrays, () if alone else (self._width,), self.form, blanks
            )
            for index, column in enumerate(made):
                if index in blanks:
                    made[index] = column.reshape(blanks[index].shape)
                elif not self._target.numpy:
                    made[index] = [column] if alone else list(column)
                else:
                    column = jax.random.key_data(column) if trees.is_key(column.dtype) else column
                    made[index] = column[None] if alone else column
            return made

        layout, tables = self.layout, self._tables_of(leaves)
        arguments = [
            jax.ShapeDtypeStruct(
                (self._width, *v.spec.shape[1:]), narrowing.device_dtype(v.spec.dtype), sharding=to
            )
            for v, to in self._arguments.items()
        ]
        blanks = {index: recycler.spec for index, recycler in self.form.recyclers.items()}
        written = [
            wanted if layout.reaches(wanted) and index not in blanks else layout.everywhere
            for index, wanted in enumerate(self._wanted)
        ]
        options: dict[str, Any] = {"donate_argnums": 2, "keep_unused": True}
        if layout.everywhere is not None:
            options["out_shardings"] = written
        with jax.set_mesh(None), jax.disable_jit(False):
            lowered = jax.jit(jaxdata_batches, **options).lower(tables, arguments, blanks)
        if self._target.across_hosts:
            lowered = compiling.without_call_stacks(lowered)
        placement = (*layout.devices, layout.everywhere, *self._arguments.values(), *written)
        return compiling.shared(lowered, placement, self.form.compiler_options, stats)

    def _evaluate(
        self, tables: Arrays, arrays: Arrays, count: tuple[int, ...], form: cpu.Form, blanks: Any
    ) -> list[Any]:
        """The outputs, from arguments that have the axes `count` in place of a chunk's first.

        Neighbouring steps with one lead are mapped as one function. An output may overwrite the
        array that `blanks` has at its index.
        """
        known = dict(zip(self._arguments, arrays, strict=True))
        spare = {self._outputs[index]: blank for index, blank in blanks.items()}
        groups = [[*group] for _, group in itertools.groupby(self._steps, lambda step: step.lead)]
        for number, group in enumerate(groups):
            later = {v for rest in groups[number + 1 :] for step in rest for v in step.reads}
            reads = [v for v in known if any(v in step.reads for step in group)]
            writes = [v for step in group for v in step.writes if v in later or v in self._outputs]
            fn = functools.partial(_one_example, group, reads, writes)
            lead, given = count + group[0].lead[1:], [known[value] for value in reads]
            with SHARDED(len(self.layout.devices) > 1):
                if group[0].lead in form.loops:
                    into = {i: spare[value] for i, value in enumerate(writes) if value in spare}
                    results = cpu.loop(fn, lead, into, tables, given, form.flat)
                else:
                    for size in reversed(lead):
                        fn = jax.vmap(fn, in_axes=(None, 0), axis_size=size)
                    results = fn(tables, given)
            known.update(zip(writes, results, strict=True))
        return [known[value] for value in self._outputs]

    def element(self, tables: Arrays, row: Arrays) -> tuple[Tree, list[jax.Array]]:
        """Within another program: the arrays of one element, and the outcomes of the checks."""
        with self.layout.tracing():
            made = self._evaluate(tables, row, (), cpu.Form(), {})
        count = len(self._placed)
        arrays = map(sharding.constrained, made[:count], self._wanted)
        found = dict(zip(self._placed, arrays, strict=True))
        positions = self.treedef.unflatten(range(self.treedef.num_leaves))
        element = jax.tree.map(found.get, trees.prune(positions, found.__contains__))
        return element, [sharding.constrained(x, self.layout.everywhere) for x in made[count:]]

    def check(self, outcomes: Sequence[Any]) -> None:
        """Waits for the outcomes of the maps' checks, and raises the first failure."""
        rest = iter(outcomes)
        for traced in self._maps:
            if traced.checks:
                traced.raise_failure([next(rest) for _ in range(traced.checks.num_leaves)])

    def _checked(self, made: list[Any]) -> list[Any]:
        count = len(self._placed)
        if len(made) == count:
            return made
        self.check(made[count:])
        return made[:count]

    def _tables_of(self, leaves: Sequence[Any]) -> list[jax.Array]:
        return [_resident(leaves[leaf]).table.on(self.layout.everywhere) for leaf in self._tables]

    def send(self, leaves: Sequence[Any], count: int, width: int = 0) -> list[tuple[Any, Any]]:
        """The tables and the arguments of each call, of those that make `count` elements."""
        width, tables = width or self._width, self._tables_of(leaves)
        arrays = [_argument(value, leaves, to) for value, to in self._arguments.items()]
        calls = []
        for start in range(0, count, width):
            part = arrays if width == self._chunk else [x[start : start + width] for x in arrays]
            if len(self.layout.devices) > 1 or sum(x.nbytes for x in part) >= _LEAST_SENT_BYTES:
                pairs = zip(part, self._arguments.values(), strict=True)
                part = [x if isinstance(x, jax.Array) else sharding.put(x, to) for x, to in pairs]
            calls.append((tables, part))
        return calls

    def _send_as_they_are(self, leaves: Sequence[Any], count: int) -> list[list[jax.Array]]:
        whole = [_argument(value, leaves) for value in self._outputs]
        rows = [[column[row, ...] for column in whole] for row in range(count)]
        if self._target.across_hosts:
            return [[*map(sharding.put, row, self._wanted)] for row in rows]
        return jax.device_put(rows, [self._wanted] * count)

    def _launch(self, calls: Sequence[tuple[Any, Any]]) -> list[Any]:
        """The outputs of each call."""
        with jax.disable_jit(False):
            made = [self._compiled(*call, self.form.blanks()) for call in calls]
        if self.layout.devices[0].platform == "cpu":
            cpu.wait(made)
        return made

    def _by_element(self, made: list[Any]) -> Iterable[Any]:
        """The outputs of each element, from those of each call."""
        fields = []
        for index, (wanted, *parts) in enumerate(zip(self._wanted, *made, strict=True)):
            if recycler := self.form.recyclers.get(index):
                parts = [recycler.elements(part, wanted) for part in parts]
            elif wanted is not None and not self.layout.reaches(wanted):
                parts = jax.device_put(parts, wanted)
            fields.append(itertools.chain(*parts))
        return zip(*fields, strict=True)

    def columns(self, leaves: Sequence[Any], count: int, stats: Stats) -> list[Any]:
        """The column of each field, on the host. What passes through is not gathered."""
        found = {position: leaves[leaf] for position, leaf in self._passed.items()}
        if self.computes:
            calls = stats.timed("transfer_seconds", self.send, leaves, count)
            (made,), lent = stats.timed("device_seconds", self._launch, calls), self.form.recyclers
            made = [lent[i].lend(x) if i in lent else buffers.copy(x) for i, x in enumerate(made)]
            found.update(zip(self._placed, self._checked(made), strict=True))
        return [found[position] for position in range(len(found))]

    def elements(self, leaves: Sequence[Any], count: int, stats: Stats) -> Chunk:
        if self._target.numpy:
            whole = [narrowing.unmarked(_on_host(c)) for c in self.columns(leaves, count, stats)]
            return [self._item([column[row] for column in whole]) for row in range(count)]
        text = {position: _on_host(leaves[leaf]) for position, leaf in self._passed.items()}

        def items(made: Iterable[Any]) -> list[Item]:
            with jax.transfer_guard("allow"):
                rows = [*map(list, itertools.islice(made, count))]
            if len(self._outputs) > len(self._placed):
                rows = [*map(self._checked, rows)]
            for position, column in text.items():
                for row, arrays in enumerate(rows):
                    arrays.insert(position, column[row])
            return [*map(self._item, rows)]

        if not self.computes:
            return items(stats.timed("transfer_seconds", self._send_as_they_are, leaves, count))
        calls = stats.timed("transfer_seconds", self.send, leaves, count)

        def dispatch() -> Callable[[], list[Item]]:
            made = stats.timed("device_seconds", self._launch, calls)
            return functools.partial(items, self._by_element(made))

        if len(self.layout.devices) == 1:
            launch = Launch(dispatch, "")
            return launch.dispatched() if self.form.recyclers else launch.run()
        shapes = (f"{v.name} as {leaves[leaf].row_spec}" for v, leaf in self._local.items())
        return Launch(dispatch, ", ".join(shapes))


def _element_spec(value: Value) -> Spec:
    return Spec(value.spec.shape[1:], value.spec.dtype)


def _outcomes(step: Operation) -> list[Value]:
    checks = step.traced and step.traced.checks
    return step.writes[-checks.num_leaves :] if checks else []


def _gathers(resident: Sequence[Any], leaves: Sequence[Any]) -> list[Operation]:
    """For each resident value, the step that reads it from its table."""

    def gather(table: int, shape: Any, tables: Arrays, index: jax.Array) -> list[jax.Array]:
        return [jax.lax.dynamic_index_in_dim(tables[table], index, keepdims=False).reshape(shape)]

    def canvas(table: int, shape: Any, tables: Arrays, address: jax.Array) -> list[jax.Array]:
        return [read_canvas(tables[table], address, shape)]

    indices: dict[int, Value] = {}
    steps = []
    for table, value in enumerate(resident):
        rows = _resident(leaves[value.leaf])
        lead = value.spec.shape[: rows.indices.ndim]
        read, each = (canvas, (3,)) if isinstance(rows.column, Canvases) else (gather, ())
        own = Value(Spec(lead + each, np.dtype(np.uint32)), value.leaf, "indices")
        reads = [indices.setdefault(id(rows.indices), own)]
        fn = functools.partial(read, table, rows.column.shape[1:])
        steps.append(Operation(fn, lead, reads, [value]))
    return steps


def read_canvas(table: jax.Array, address: jax.Array, shape: tuple[int, int, int]) -> jax.Array:
    """The (H, W, C) pixels at one of `Canvases.addresses`."""
    page, start, stride = address

    def row(at: jax.Array) -> jax.Array:
        return jax.lax.dynamic_slice(table, (page, at), (1, shape[1] * shape[2]))

    return jax.vmap(row)(start + stride * np.arange(shape[0], dtype=np.uint32)).reshape(shape)


def _interleaved(gathers: Sequence[Operation], maps: Sequence[Operation]) -> list[Operation]:
    """Each gather comes just before the first map that reads it, so that the two can fuse."""
    pending = {gather.writes[0]: gather for gather in gathers}
    steps: list[Operation] = []
    for step in maps:
        steps += [*(pending.pop(value) for value in step.reads if value in pending), step]
    return [*pending.values(), *steps]


def _one_example(
    steps: Sequence[Operation], reads: list[Value], writes: list[Value], tables: Arrays, row: Arrays
) -> list[jax.Array]:
    known = dict(zip(reads, row, strict=True))
    for step in steps:
        results = step.fn(tables, *(known[value] for value in step.reads))
        known.update(zip(step.writes, results, strict=True))
    return [known[value] for value in writes]


def _argument(value: Any, leaves: Sequence[Any], layout: Any = None) -> Any:
    leaf = leaves[value.leaf]
    if nvjpeg.is_encoded(leaf):
        return nvjpeg.put(leaf, layout)
    own: Any
    if value.holds == "indices":
        rows = _resident(leaf)
        is_canvas = isinstance(rows.column, Canvases)
        own = (rows.column.addresses(rows.indices) if is_canvas else rows.indices).astype(np.uint32)
    else:
        own = leaf.column if isinstance(leaf, LocalRows) else _on_host(leaf)
        own = narrowing.narrow(own, value.name)
    return leaf.put(own) if isinstance(leaf, LocalRows) else own


def _item_maker(
    treedef: TreeDef, numeric: Sequence[int], arrays_only: bool
) -> Callable[[list[Any]], Item]:
    if not arrays_only or len(numeric) == treedef.num_leaves:
        return lambda leaves: (treedef.unflatten(leaves), {})
    if not numeric:
        raise TypeError(
            "prefetch_to_device delivers arrays only, and these elements hold nothing but text. "
            "Turn it into numbers in map(..., host=True) first."
        )
    positions = treedef.unflatten(range(treedef.num_leaves))
    parts = [
        jax.tree.flatten(trees.prune(positions, numeric.__contains__)),
        jax.tree.flatten(trees.prune(positions, lambda i: i not in numeric)),
    ]

    def item(leaves: list[Any]) -> Item:
        arrays, text = (part.unflatten([leaves[i] for i in chosen]) for chosen, part in parts)
        return arrays, text

    return item
