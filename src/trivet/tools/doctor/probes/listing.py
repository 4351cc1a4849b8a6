"""Listing a back end's devices. Its library is often missing, so that is checked before any slow import."""

from collections.abc import Iterator, Sequence

from trivet.diagnosis.results import DeviceProbe
from trivet.errors import DeviceError
from trivet.support import libraries
from trivet.tools.doctor.child import Begin


def list_devices(backend: str, names: Sequence[str]) -> Iterator[Begin | DeviceProbe]:
    yield Begin("load")
    try:
        libraries.load(names)
    except OSError as error:
        raise DeviceError(str(error)) from None
    yield Begin("start")
    from trivet.tools.doctor.probes.steps import api_of, run_steps

    # The devices are listed without being queried, so that one broken card does not hide the rest.
    yield from (devices := api_of(backend).devices())
    if only_software(devices):  # With no real card to isolate, test it here and save starting another child.
        yield from run_steps(backend, 0)


def only_software(devices: Sequence[DeviceProbe]) -> bool:
    return {(device.name, device.software) for device in devices} == {("vulkan:0", True)}
