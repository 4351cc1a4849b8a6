"""`trivet run`."""

from pathlib import Path
from typing import Annotated, Any

from numpy.typing import NDArray
from typer import Option

from trivet import api
from trivet.cli import display, options, shapes
from trivet.cli.inputs import Preprocessing, gather_feeds
from trivet.inputs.arrays import write_npz
from trivet.runtime.marshalling import as_arrays
from trivet.runtime.signature import format_shape
from trivet.support.files import atomic_write

_VALUES_SHOWN = 6


def run(
    model: options.Model,
    inputs: options.Inputs = None,
    output: Annotated[Path | None, Option("--output", "-o", metavar="OUT.npz", help="Save the outputs.")] = None,
    device: options.Device = "auto",
    only: options.Only = None,
    shape: options.Shapes = None,
    max_shape: options.MaxShapes = None,
    value: options.Values = None,
    precision: options.Precision = None,
    keep_fp32: options.KeepFp32 = None,
    quantize: options.Quantize = None,
    tune: options.Tune = 0,
    mean: options.Mean = "0",
    std: options.Std = "1",
    tokenizer: options.Tokenizer = None,
    as_json: options.Json = False,
) -> None:
    """Run a model once. Inputs that no file gives are seeded random ones."""
    if output is not None:
        options.check_output(output, ".npz")
    source, largest = api.read(model, only, quantize), shapes.parse_max_shapes(max_shape)
    feeds = gather_feeds(source, inputs, shape, Preprocessing(model, tokenizer, mean, std), value, largest)
    ahead = api.ahead_of(source, feeds, largest) if shape or largest else {}
    with api.load(source, device, precision=precision, keep_fp32=keep_fp32 or (), tune=tune, **ahead) as session:
        results, info = as_arrays(session.run(feeds)), session.device
    if output is not None:
        with atomic_write(output) as file:
            write_npz(file, results)
    if as_json:
        outputs = [_output_json(name, array, with_data=output is None) for name, array in results.items()]
        display.print_json({"device": info.name, "outputs": outputs})
        return
    print(f"Ran on {info.name} ({info.description})")
    display.print_table(
        ["Output", "Type", "Shape", ">Min", ">Max", "Values"], (_row(name, array) for name, array in results.items())
    )


def _type(array: NDArray[Any]) -> str:
    return "string" if array.dtype.kind == "U" else array.dtype.name


def _output_json(name: str, array: NDArray[Any], with_data: bool) -> dict[str, Any]:
    output: dict[str, Any] = {"name": name, "dtype": _type(array), "shape": array.shape}
    if with_data:
        output["data"] = display.flat(array)
    return output


def _row(name: str, array: NDArray[Any]) -> list[str]:
    def number(value: Any) -> str:
        return str(value) if array.dtype.kind in "biuU" else f"{float(value):.5g}"

    extremes = [number(array.min()), number(array.max())] if array.size and array.dtype.kind != "U" else ["", ""]
    values = " ".join(map(number, array.flat[:_VALUES_SHOWN])) + (" ..." if array.size > _VALUES_SHOWN else "")
    return [name, _type(array), format_shape(array.shape), *extremes, values]
