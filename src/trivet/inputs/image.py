"""An image file as a tensor."""

import logging
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trivet.errors import InputError, UsageError
from trivet.inputs.layout import layout_of
from trivet.runtime import host
from trivet.runtime.artifact import TensorSpec
from trivet.runtime.signature import format_shape
from trivet.support.extras import needs, numpy_type

with needs("images", "Reading an image"):
    from PIL import ExifTags, Image, ImageOps, ImageSequence

_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_REDUCED = 1  # The bit of a TIFF page's NewSubfileType that marks it as a smaller copy of another.
_log = logging.getLogger("trivet")


def read_image(path: Path, spec: TensorSpec, declared: TensorSpec, mean: str, std: str) -> NDArray[Any]:
    """The image, upright and in the input's size, layout and type, with a row for each of its pages or frames.

    A symbolic height or width takes the image's.
    """
    layout, fixed = _axes(spec, declared)
    rows: list[NDArray[np.uint8]] = []
    all_steps: dict[str, None] = {}
    for page, steps in _pages(path):
        rows.append(_fit(page, fixed, steps))
        all_steps |= dict.fromkeys(steps)
        if len(rows) > 1:
            host.require_memory(len(rows) * rows[0].size * 16)  # Scaling them takes a few copies in floats.
    steps, batch = list(all_steps), fixed.get("N", len(rows))
    if len(rows) not in (1, batch):
        raise InputError(
            f"{path} has {len(rows)} pages or frames, each of which is a row, but {spec.name!r} has the shape "
            f"{format_shape(spec.shape)}. Save each as a file of its own."
        )
    if len({row.shape for row in rows}) > 1:
        raise InputError(f"The pages of {path} differ in size. Give --shape, or save each as a file of its own.")

    pixels, scale = _scale(np.stack(rows), spec, mean, std)
    steps.append(scale)
    if batch > 1:
        steps.append(f"repeated {batch} times" if len(rows) == 1 else f"with its {batch} pages or frames as rows")
    pixels = np.broadcast_to(pixels, (batch, *pixels.shape[1:]))
    sizes = dict(zip("NHWC", pixels.shape, strict=True))
    shape = [sizes[axis] for axis in layout]
    _log.info("%s: %s; %r is %s %s.", path, ", ".join(steps), spec.name, layout, format_shape(shape))
    return np.array(pixels.transpose(0, 3, 1, 2) if "CHW" in layout else pixels, spec.dtype, order="C").reshape(shape)


def check_scaling(spec: TensorSpec, declared: TensorSpec, mean: str, std: str) -> None:
    """Refuse a bad `--mean` or `--std` before any image is read."""
    _scale(np.zeros(_axes(spec, declared)[1]["C"], np.uint8), spec, mean, std)


def _axes(spec: TensorSpec, declared: TensorSpec) -> tuple[str, dict[str, int]]:
    """The layout, and the sizes that the model fixes."""
    if not (layout := layout_of(spec, declared)):
        raise InputError(
            f"An image does not fit {spec.name!r}, whose shape is {format_shape(spec.shape)}: it needs NCHW or NHWC "
            "with 1, 3 or 4 channels, or NHW. Give a .npy file instead."
        )
    fixed = {axis: size for axis, size in zip(layout, spec.shape, strict=True) if isinstance(size, int)}
    return layout, {"C": 3} | {axis: 1 for axis in "NC" if axis not in layout} | fixed


def _pages(path: Path) -> Iterator[tuple[Image.Image, list[str]]]:
    """Each page or frame, upright and with 8 bits a channel, and the steps that made it so."""
    try:
        # Pillow warns of photos that it reads well: those with odd EXIF data, or of over 89 megapixels.
        with warnings.catch_warnings(action="ignore"), Image.open(path) as file:
            # A camera's JPEG may hold further pictures, but they are previews and maps of depth or gain.
            for number, page in enumerate([file] if file.format == "MPO" else ImageSequence.Iterator(file)):
                tags = getattr(page, "tag_v2", {})
                if number and tags.get(ExifTags.Base.NewSubfileType, 0) & _REDUCED:
                    continue
                steps = [f"a {page.width}x{page.height} {page.mode} image"]
                if page.getexif().get(ExifTags.Base.Orientation, 1) != 1:
                    steps.append("turned upright")
                image = ImageOps.exif_transpose(page)
                if image.mode == "LAB":  # Pillow converts it to nothing else.
                    image = image.convert("RGB")
                if image.mode == "F" or image.mode.startswith("I"):
                    image = _eight_bits(path, image, tags.get(ExifTags.Base.BitsPerSample, (16,))[0], bool(tags))
                    steps.append("reduced to 8 bits")
                yield image, steps
    except (OSError, SyntaxError, ValueError, TypeError, IndexError, Image.DecompressionBombError) as error:
        raise InputError(f"Can't read the image {path}: {error}. Save it again as PNG or JPEG.") from error


def _eight_bits(path: Path, image: Image.Image, bits: int, is_tiff: bool) -> Image.Image:
    """Pillow's own conversion clips, and does not scale."""
    remedy = "so its scale is unknown. Save it with 8 or 16 unsigned bits, or give a .npy file instead."
    if is_tiff and image.mode == "I":  # These are measurements or labels, with no standard value for white.
        raise InputError(f"{path} holds {'signed 16' if bits == 16 else bits}-bit integers, {remedy}")
    pixels, white = np.asarray(image), 1 if image.mode == "F" else 2**bits - 1
    if not (pixels.min() >= 0 and pixels.max() <= white):
        raise InputError(f"{path} has values outside 0..{white}, {remedy}")
    return Image.fromarray(np.rint(pixels * (255 / white)).astype(np.uint8))


def _fit(image: Image.Image, fixed: dict[str, int], steps: list[str]) -> NDArray[np.uint8]:
    """Its pixels as HWC, with the input's channels and size. Each conversion is described in `steps`."""
    mode = _MODES[fixed["C"]]
    if mode != "RGBA" and image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        steps.append("laid over white")
    if image.mode != mode:
        image = image.convert(mode)
        steps.append(f"converted to {'grey' if mode == 'L' else mode}")
    width, height = fixed.get("W", image.width), fixed.get("H", image.height)
    if image.size != (width, height):
        image = image.resize((width, height), Image.Resampling.BILINEAR)
        steps.append(f"resized to {width}x{height}")
    return np.atleast_3d(np.asarray(image))


def _scale(pixels: NDArray[np.uint8], spec: TensorSpec, mean: str, std: str) -> tuple[NDArray[Any], str]:
    offset, divisor = _per_channel("--mean", mean, pixels.shape[-1]), _per_channel("--std", std, pixels.shape[-1])
    normalised = offset.any() or (divisor != 1).any()
    if numpy_type(spec.dtype).kind not in "biu":
        if not divisor.all():
            raise UsageError("--std can't be 0, since the image is divided by it.")
        how = f"scaled to 0..1, less {mean}, over {std}" if normalised else "scaled to 0..1"
        return (pixels / np.float32(255) - offset) / divisor, how
    if normalised:
        raise UsageError(f"--mean and --std apply to floating-point inputs, but {spec.name!r} is {spec.dtype}.")
    if not np.can_cast(np.uint8, spec.dtype):
        raise InputError(f"{spec.name!r} is {spec.dtype}, which can't hold pixels of 0..255. Give a .npy file instead.")
    return pixels, "kept as 0..255"


def _per_channel(option: str, text: str, channels: int) -> NDArray[np.float32]:
    try:
        return np.broadcast_to(np.asarray_chkfinite(text.split(","), np.float32), channels)
    except ValueError:
        raise UsageError(f"Can't read {option} {text!r}. Give one number, or {channels} with commas between.") from None
