"""Count the instructions in the CUDA kernels' inner loops, in the sm_90 code of this build."""

import functools
import importlib.util
import re
import subprocess
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple


class Loop(NamedTuple):
    """The innermost loops of `kernel` that have `per` and `beside`, measured for each `per`."""

    kernel: str
    per: str
    beside: str
    target: float


LOOPS = {
    "Bilateral: staging a cell": Loop("strip_forward<float, 2>", "STS", "LDG", 42),
    "Bilateral: an RGB tap": Loop("general_forward<float, 3, true>", "MUFU.EX2", "LDS", 23),
    "Bilateral: a backward tap": Loop("gather_gradient<float, 1, true>", "MUFU.EX2", "LDS", 25),
    "Gibbs, 100 chains: a multiply-add": Loop("whole_chain<float>", "FFMA", "LDG.E.128", 3),
}


@functools.cache
def kernels() -> dict[str, list[tuple[int, str]]]:
    """Each kernel's (address, instruction) pairs. It is empty for a build without sm_90."""
    tools, extension = map(importlib.util.find_spec, ("nvidia.cu13", "regdeep_native._C"))
    assert tools and tools.submodule_search_locations and extension and extension.origin
    folder = Path(tools.submodule_search_locations[0], "bin")
    command = [str(folder / "cuobjdump"), "-sass", "-arch=sm_90", extension.origin]
    text = subprocess.run(command, env={"PATH": folder}, capture_output=True, text=True).stdout
    found = {}
    for part in subprocess.check_output("c++filt", input=text, text=True).split("Function : ")[1:]:
        lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(?:@\S+ )?(.*?) ?;", part)
        found[part.split("\n")[0]] = [(int(address, 16), line) for address, line in lines]
    return found


def inner_loops(code: list[tuple[int, str]]) -> Iterator[Counter[str]]:
    """The opcodes of each loop that holds no other."""
    jumps = ((re.match(r"BRA.*0x([0-9a-f]+)", line), address) for address, line in code)
    loops = [(int(jump[1], 16), end) for jump, end in jumps if jump and int(jump[1], 16) < end]
    for start, end in loops:
        if not any(start <= a and b <= end and (a, b) != (start, end) for a, b in loops):
            yield Counter(line.split()[0] for at, line in code if start <= at <= end)


def _count(opcodes: Counter[str], prefix: str) -> int:
    return sum(count for opcode, count in opcodes.items() if opcode.startswith(prefix))


def cost(loop: Loop) -> float:
    """Of the loop's variants, such as one for each dtype of the input, the dearest."""
    (code,) = (code for name, code in kernels().items() if loop.kernel in name)
    return max(
        opcodes.total() / _count(opcodes, loop.per)
        for opcodes in inner_loops(code)
        if _count(opcodes, loop.per) and _count(opcodes, loop.beside)
    )


def optimizer_loops() -> tuple[int, int]:
    """How many loops of the optimizer load 16 bytes, and how many of those move any less."""
    wide = [
        opcodes
        for name, code in kernels().items()
        for opcodes in (inner_loops(code) if "update_chunks" in name else ())
        if _count(opcodes, "LDG.E.128")
    ]
    narrow = ([op for op in loop if op[:3] in ("LDG", "STG") and ".128" not in op] for loop in wide)
    return len(wide), sum(map(bool, narrow))


def main() -> None:
    if not kernels():
        print("To count instructions, build for sm_90: make launches CUDA_ARCH=90-real")
        return
    print("| Inner loop | Instructions | Target |\n|---|--:|--:|")
    wide, narrow = optimizer_loops()
    rows = {name: (cost(loop), loop.target) for name, loop in LOOPS.items()}
    rows[f"Optimizer: of {wide} vector loops, those with a smaller access"] = narrow, 0
    for name, (found, target) in rows.items():
        print(f"| {name} | {found:.3g} | {target:g}{' MISSED' * (found > target)} |")


if __name__ == "__main__":
    main()
