"""From `shapes`, `values`, `max_shapes` and `buckets` to the variants that are compiled ahead."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace

from trivet.errors import InputError, UsageError
from trivet.runtime.artifact import Axis, TensorSpec
from trivet.runtime.artifact.symbols import named_sizes
from trivet.runtime.buckets import Buckets
from trivet.runtime.signature import Values, Variant, bind, bind_shapes, format_shape, places_of, refuse_unknown

_Shapes = Mapping[str, Sequence[int]]


def variants_of(
    inputs: Sequence[TensorSpec],
    deciding: Sequence[str],
    shapes: Sequence[_Shapes],
    values: Sequence[Values],
    buckets: Buckets | None = None,
    max_shapes: _Shapes | None = None,
) -> list[Variant]:
    """The distinct variants for each pair from the two lists, the largest first. A list of length 1 is broadcast."""
    for each in *shapes, {} if max_shapes is None else max_shapes:
        _require_dict(each, "{'input': (1, 3, 224, 224)}")
    for given in values:
        _require_dict(given, "{'k': [5]}")
    count = max(len(shapes), len(values))
    if {len(shapes), len(values)} - {1, count}:
        raise UsageError(f"There are {len(shapes)} sets of shapes and {len(values)} of values. Give 1 or {count}.")
    decided = [name for name in deciding if any(name in given for given in values)]  # Plans read the others.
    largest = _largest_shapes(inputs, decided, max_shapes, buckets) if max_shapes else None

    def variants(shapes: _Shapes, values: Values) -> Iterator[Variant]:
        def bound(shapes: _Shapes) -> Variant:
            return bind(inputs, decided, shapes, values)

        if largest is not None:
            for each in buckets.spread(largest) if buckets else [largest]:
                yield _with_axes(inputs, bound(each), bound(largest))
            if shapes:
                yield bound(shapes)
        elif buckets:
            for variant in map(bound, buckets.spread(shapes)):
                ranged = _with_axes(inputs, variant, variant)
                yield replace(ranged, axes=tuple(axis for axis in ranged.axes if axis.name in buckets.sizes))
        else:
            yield bound(shapes)

    pairs = ((shapes[index % len(shapes)], values[index % len(values)]) for index in range(count))
    return list({variant.key: variant for pair in pairs for variant in variants(*pair)}.values())


def with_limits(variants: Sequence[Variant], max_sizes: Mapping[str, int]) -> list[Variant]:
    _require_dict(max_sizes, "{'/Range': 20000}")
    for node, size in max_sizes.items():
        if not (isinstance(size, int) and 0 < size < 2**56):
            raise UsageError(f"The largest size at the node {node!r} must be a positive number, but is {size!r}.")
    return [replace(variant, limits=tuple(sorted(max_sizes.items()))) for variant in variants]


def _require_dict(given: object, example: str) -> None:
    if not isinstance(given, Mapping):
        raise UsageError(f"Expected a dict such as {example}, but got {given!r}.")


def _largest_shapes(
    inputs: Sequence[TensorSpec], deciding: Sequence[str], given: _Shapes, buckets: Buckets | None
) -> _Shapes:
    """`given`, and the shapes of the inputs that follow from its symbols or from the largest buckets."""
    refuse_unknown(inputs, given)
    if decided := [name for name in given if name in deciding]:
        raise InputError(
            f"Input {decided[0]!r} is given a value, so it has no largest shape. Give only one of the two."
        )
    shapes = bind_shapes([spec for spec in inputs if spec.name in given], given)
    sizes = {axis: {each[-1]} for axis, each in buckets.sizes.items()} if buckets else {}
    for axis, size in named_sizes(inputs, shapes):
        if buckets and axis in buckets.sizes and size != buckets.sizes[axis][-1]:
            raise UsageError(
                f"The axis {axis!r} has the largest size {size}, but its largest bucket is {buckets.sizes[axis][-1]}. "
                "Make them equal."
            )
        sizes.setdefault(axis, set()).add(size)

    def follow(spec: TensorSpec, size: int | str) -> int:
        found = sorted(sizes.get(size, ())) if isinstance(size, str) else [size]
        if len(found) == 1:
            return found[0]
        cause = f"{size!r} is given as both {found[0]} and {found[1]}" if found else f"nothing bounds {size!r}"
        raise InputError(
            f"Input {spec.name!r} has the shape {format_shape(spec.shape)}, and {cause}. "
            "Give this input's largest shape too, with `--max-shape` or `max_shapes=`."
        )

    followers = (spec for spec in inputs if spec.name not in given and spec.name not in deciding)
    return shapes | {spec.name: tuple(follow(spec, size) for size in spec.shape) for spec in followers}


def _with_axes(inputs: Sequence[TensorSpec], variant: Variant, largest: Variant) -> Variant:
    """Let each symbolic axis run from 0 to its size. Those with one name and one `largest` size are one axis."""
    groups: dict[Hashable, Axis] = {}
    for place, name, named in places_of(inputs, variant):
        size, most = (each.shapes[place[0]][place[1]] for each in (variant, largest))
        key = (name, most) if named else place
        groups[key] = Axis(name, (*groups[key].places, place) if key in groups else (place,), 0, size)
    return replace(variant, axes=tuple(groups.values()), exhaustive=bool(groups))
