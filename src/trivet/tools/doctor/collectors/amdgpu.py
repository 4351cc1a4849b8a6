"""AMD's GPUs, from amdgpu's files in sysfs and from the topology of its compute interface, KFD."""

from trivet.diagnosis.facts import Gpu, Health
from trivet.tools.doctor.collectors import pci
from trivet.tools.doctor.machine import Machine, find, integer

_NODES = "/sys/class/kfd/kfd/topology/nodes"


def collect(machine: Machine) -> list[Gpu] | None:
    targets: dict[str, tuple[int, str | None]] = {}
    for index, properties in enumerate(_compute_nodes(machine)):
        targets.setdefault(address_of(properties), (index, _gfx(properties)))  # A partitioned card has several nodes.
    bound = [name for name in machine.names("/sys/bus/pci/drivers/amdgpu") if pci.ADDRESS.fullmatch(name)]
    addresses = sorted({*targets, *bound})
    return [_gpu(machine, address, *targets.get(address, (None, None))) for address in addresses] or None


def _compute_nodes(machine: Machine) -> list[str]:
    """The properties of KFD's GPU nodes. CPUs are nodes too, and a container can read only the GPUs it was given."""
    nodes = map(machine.text, machine.glob(_NODES, "*/properties"))
    return [properties for properties in nodes if _property(properties, "simd_count") > 0]


def _property(properties: str, name: str) -> int:
    return integer(find(rf"^{name} (\d+)", properties)) or 0


def address_of(properties: str) -> str:
    """The PCI address of a KFD node. The function bits hold a partition's number, so they are dropped."""
    place = _property(properties, "location_id")
    return f"{_property(properties, 'domain'):04x}:{place >> 8:02x}:{place >> 3 & 0x1F:02x}.0"


def _gfx(properties: str) -> str | None:
    version = _property(properties, "gfx_target_version")  # 90010 is gfx90a.
    return f"gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}" if version else None


def _gpu(machine: Machine, address: str, index: int | None, gfx: str | None) -> Gpu:
    device = f"{pci.DEVICES}/{address}"
    return Gpu(
        vendor="amd",
        name=machine.text(f"{device}/product_name") or None,
        address=address,
        index=index,
        gfx=gfx,
        memory=machine.number(f"{device}/mem_info_vram_total"),
        memory_used=machine.number(f"{device}/mem_info_vram_used"),
        vbios=machine.text(f"{device}/vbios_version") or None,
        health=_health(machine, device),
    )


def _health(machine: Machine, device: str) -> Health:
    def sensor(scale: float, *names: str) -> float | None:
        paths = (path for name in names for path in machine.glob(device, f"hwmon/hwmon*/{name}"))
        return next((value / scale for value in map(machine.number, paths) if value is not None), None)

    # Use the edge temperature, or the hotspot's on cards that have no edge sensor.
    thermometer = "temp1" if sensor(1, "temp1_input") is not None else "temp2"
    errors = machine.text(f"{device}/ras/umc_err_count")
    return Health(
        utilization=machine.number(f"{device}/gpu_busy_percent"),
        temperature=sensor(1e3, f"{thermometer}_input"),
        slowdown_temperature=sensor(1e3, f"{thermometer}_crit"),
        power=sensor(1e6, "power1_average", "power1_input"),
        power_limit=sensor(1e6, "power1_cap"),
        default_power_limit=sensor(1e6, "power1_cap_default"),
        ecc=True if errors else None,
        ecc_corrected=integer(find(r"^ce: (\d+)", errors)),
        ecc_uncorrected=integer(find(r"^ue: (\d+)", errors)),
    )
