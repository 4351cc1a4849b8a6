"""The metadata of an AMD code object's kernel, from the ELF note that ROCm itself reads."""

import io

import msgpack
from elftools.elf.elffile import ELFFile

_METADATA = 32  # NT_AMDGPU_METADATA


def metadata(code):
    notes = ELFFile(io.BytesIO(code)).get_section_by_name(".note").iter_notes()
    (note,) = (note for note in notes if note["n_name"] == "AMDGPU" and note["n_type"] == _METADATA)
    return msgpack.unpackb(note["n_descdata"])


def kernel(code):
    """Its fields, without their leading dots."""
    (fields,) = metadata(code)["amdhsa.kernels"]
    return {name.lstrip("."): value for name, value in fields.items()}


def spills(code):
    """Each kind of spill that the kernel has, with its count. Arrays kept out of registers count as private memory."""
    fields = kernel(code)
    kinds = "private_segment_fixed_size", "vgpr_spill_count", "sgpr_spill_count"
    return {name: fields[name] for name in kinds if fields[name]}
