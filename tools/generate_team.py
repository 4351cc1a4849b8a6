"""Write the machine code of the runtime's copy threads, with Zig's C compiler. Run it after changing team.c."""

import hashlib
import subprocess
import sys
import tempfile
from pathlib import Path

from elftools.elf.elffile import ELFFile

SOURCE = Path(__file__).parents[1] / "src/trivet/runtime/copies/team.c"
MACHINES = {"x86_64": ["-fcf-protection=none"], "aarch64": ["-mno-outline-atomics"]}
OPTIONS = ["-std=c11", "-Os", "-Wall", "-Werror", "-g0", "-fPIC", "-mcpu=baseline", "-ffreestanding", "-c"]
OPTIONS += ["-fno-stack-protector", "-fno-sanitize=all", "-fno-function-sections"]
LINE_BYTES = 52


def machine_code(machine: str) -> tuple[dict[str, int], bytes]:
    """The offset of each function, and the code."""
    with tempfile.TemporaryDirectory() as folder:
        built = Path(folder, "team.o")
        target = ["-target", f"{machine}-linux-none", *MACHINES[machine]]
        subprocess.run([sys.executable, "-m", "ziglang", "cc", *target, *OPTIONS, SOURCE, "-o", built], check=True)
        with built.open("rb") as file:
            elf = ELFFile(file)
            if elf.get_section_by_name(".rela.text"):
                sys.exit(f"For {machine}, {SOURCE.name} refers to a symbol. Pass it in `struct team`.")
            symbols = elf.get_section_by_name(".symtab").iter_symbols()
            entries = {each.name: each["st_value"] for each in symbols if each["st_info"]["bind"] == "STB_GLOBAL"}
            return entries, elf.get_section_by_name(".text").data()


def generate() -> str:
    lines = [
        '"""The machine code of team.c, for Linux. tools/generate_team.py writes this file: do not edit it."""\n',
        f'SOURCE_SHA256 = "{hashlib.sha256(SOURCE.read_bytes()).hexdigest()}"\n',
        "# For each machine, the offsets of the functions and the code.",
        "CODE = {",
    ]
    for machine in MACHINES:
        entries, code = machine_code(machine)
        offsets = ", ".join(f'"{name}": {offset}' for name, offset in entries.items())
        lines += [f'    "{machine}": (', f"        {{{offsets}}},"]
        lines += [f'        "{code[at : at + LINE_BYTES].hex()}"' for at in range(0, len(code), LINE_BYTES)]
        lines[-1] += ",\n    ),"
    return "\n".join([*lines, "}\n"])


if __name__ == "__main__":
    SOURCE.with_name("team_code.py").write_text(generate())
