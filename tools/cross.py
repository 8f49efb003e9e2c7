"""Build for Windows or macOS on Linux, through CMake, with the clang of the package `ziglang`.

  wheel-windows   writes a wheel into dist/
  check-macos     links the extension for arm64, which cannot run here
  compile         only compiles for both, without optimisation

The first two check what the library imports and exports. All are for this Python's version, and
fail on a warning.
"""

import argparse
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path
from typing import NamedTuple

import lief
import pybind11
import ziglang

from . import conda

ROOT = Path(__file__).resolve().parents[1]
VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"
DIGITS = VERSION.replace(".", "")
PYTHON = f"python {VERSION}.*"
DYNAMIC_LOOKUP = 0xFE  # Mach-O's number for no library in particular
WINDOWS_TAG = f"cp{DIGITS}-cp{DIGITS}-win_amd64"


class System(NamedTuple):
    work: Path
    zig_target: str
    conda_platform: str
    suffix: str  # of an extension module
    headers: str
    objects: list[str]  # CMake's targets that are compiled and not linked


WINDOWS = System(
    ROOT / "build" / "windows",
    "x86_64-windows-gnu",
    "win-64",
    f".cp{DIGITS}-win_amd64.pyd",
    "include",
    ["avx512", "avx2", "baseline", "bindings"],
)
MACOS = System(
    ROOT / "build" / "macos",
    "aarch64-macos.11.0",
    "osx-arm64",
    f".cpython-{DIGITS}-darwin.so",
    f"include/python{VERSION}",
    ["baseline", "bindings"],
)


def cmake_settings(system: System) -> dict[str, object]:
    python = conda.unpack(PYTHON, system.conda_platform, system.work / f"python{VERSION}")
    settings: dict[str, object] = {
        "CMAKE_TOOLCHAIN_FILE": ROOT / "cmake" / "Zig.cmake",
        "ZIG": Path(ziglang.__file__).with_name("zig"),
        "ZIG_TARGET": system.zig_target,
        "Python_INCLUDE_DIR": python / system.headers,
        "PYTHON_MODULE_EXTENSION": system.suffix,
        "PYTHON_MODULE_DEBUG_POSTFIX": "",
        "PYTHON_IS_DEBUG": "OFF",
        "pybind11_DIR": pybind11.get_cmake_dir(),
        "REGDEEP_STRICT": "ON",
    }
    if system is WINDOWS:
        settings["Python_LIBRARY"] = python / "libs" / f"python{DIGITS}.lib"
    return settings


def build(folder: Path, settings: dict[str, object], targets: list[str]) -> None:
    defines = [f"-D{name}={value}" for name, value in settings.items()]
    subprocess.run(["cmake", "-GNinja", f"-S{ROOT}", f"-B{folder}", *defines], check=True)
    subprocess.run(["cmake", "--build", folder, "--target", *targets], check=True)


def compile_both() -> None:
    for system in (WINDOWS, MACOS):
        build(system.work / "unoptimised", cmake_settings(system), system.objects)


def check_library(loaded: list[str], allowed: str, exported: list[str]) -> None:
    print(f"The extension loads {', '.join(loaded)}, and exports {', '.join(exported)}.")
    if others := [name for name in loaded if not re.fullmatch(allowed, name, re.IGNORECASE)]:
        sys.exit(f"It must not load {', '.join(others)}.")
    if exported != ["PyInit__C"]:
        sys.exit("It must export PyInit__C alone.")


def wheel_windows() -> None:
    settings = {f"cmake.define.{name}": value for name, value in cmake_settings(WINDOWS).items()}
    settings |= {"build-dir": WINDOWS.work / "release", "wheel.tags": WINDOWS_TAG}
    settings |= {"cmake.python-hints": "false", "install.strip": "false"}
    command = [sys.executable, "-m", "build", "--wheel", "--no-isolation"]
    command += [f"-C{name}={value}" for name, value in settings.items()]
    shutil.rmtree(unchecked := WINDOWS.work / "unchecked", ignore_errors=True)
    subprocess.run([*command, f"--outdir={unchecked}", ROOT], check=True)
    (wheel,) = unchecked.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        library = lief.PE.parse(archive.extract(f"regdeep_native/_C{WINDOWS.suffix}", unchecked))
    assert library is not None
    check_library(
        [str(each.name) for each in library.imports],
        rf"(python{DIGITS}|kernel32|api-ms-win-crt-.*)\.dll",
        [str(function.name) for function in library.exported_functions],
    )
    (ROOT / "dist").mkdir(exist_ok=True)
    print(f"Wrote {wheel.replace(ROOT / 'dist' / wheel.name)}")


def check_macos() -> None:
    linker = conda.install("lld", None, MACOS.work / "lld")
    libcxx = conda.unpack("libcxx", MACOS.conda_platform, MACOS.work / "libcxx")
    # Zig's list of the system's symbols names an architecture that this linker does not know.
    symbols = Path(ziglang.__file__).with_name("lib") / "libc" / "darwin" / "libSystem.tbd"
    libsystem = MACOS.work / symbols.name
    libsystem.write_text(symbols.read_text().replace("arm64e.x1-", "arm64e-"))
    settings = cmake_settings(MACOS) | {
        "CMAKE_BUILD_TYPE": "Release",
        "CMAKE_PROJECT_INCLUDE": ROOT / "cmake" / "LinkForMacos.cmake",
        "CMAKE_STRIP": "",
        "MACOS_LINKER": linker / "bin" / "ld64.lld",
        "MACOS_LIBSYSTEM": libsystem,
        "MACOS_LIBCXX": libcxx / "lib" / "libc++.1.dylib",
    }
    build(folder := MACOS.work / "release", settings, ["_C"])
    library = lief.parse(folder / f"_C{MACOS.suffix}")
    assert isinstance(library, lief.MachO.Binary)
    check_library(
        [Path(each.name).name for each in library.libraries],
        r"(libSystem\.B|libc\+\+\.1)\.dylib",
        [str(symbol.name)[1:] for symbol in library.exported_symbols],
    )
    # What neither library defines is looked up in the process, where only Python is sure to be.
    unbound = [str(s.name) for s in library.imported_symbols if s.library_ordinal == DYNAMIC_LOOKUP]
    if others := [name for name in unbound if not name.lstrip("_").startswith("Py")]:
        sys.exit(f"Nothing defines {', '.join(others)}.")
    print(f"It takes {len(unbound)} symbols from Python, and the rest from those libraries.")


def main(argv: list[str] | None = None) -> None:
    jobs = {"wheel-windows": wheel_windows, "check-macos": check_macos, "compile": compile_both}
    parser = argparse.ArgumentParser(
        prog="python -m tools.cross",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("job", choices=jobs)
    jobs[parser.parse_args(argv).job]()


if __name__ == "__main__":
    main()
