"""Test the Windows wheel in dist/ under Wine: the check of each kernel, the demo and the CPU tests.

Windows's Python and the tests' packages are set up once, in build/windows. pip installs the wheel
there, and everything runs in a folder outside the checkout. Arguments go to pytest, and with any,
only pytest runs.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from . import conda, cross
from .cross import ROOT, VERSION, WINDOWS, WINDOWS_TAG

PYTHON = WINDOWS.work / f"wine-python{VERSION}"
ENVIRONMENT = {
    "WINEPREFIX": str(WINDOWS.work / "wine"),
    "WINEARCH": "win64",
    "WINEDEBUG": "-all",
    # No dialog asks for Mono or Gecko, or opens a debugger. The C and C++ runtimes are Microsoft's:
    # on Wine's own, NumPy aborts, and torch crashes at an error in a backward pass.
    "WINEDLLOVERRIDES": "mscoree,mshtml=;winedbg.exe=d;"
    "ucrtbase,msvcp140,vcruntime140,vcruntime140_1=n,b",
    "PYTHONDONTWRITEBYTECODE": "",
    "KMP_AFFINITY": "disabled",  # OpenMP aborts when it asks Wine about the processors
    "MPLBACKEND": "agg",  # there is no screen
    "OMP_WAIT_POLICY": "passive",
}
# What the tests read, beside the package.
BESIDE = ["benchmarks", "docs", "examples", "tests", "tools"]
BESIDE += ["CHANGELOG.md", "CITATION.cff", "README.md", "pyproject.toml"]


def wine(*command: object, folder: Path = ROOT) -> None:
    """Python under Wine cannot take a terminal or a file as its streams, so it gets pipes."""
    print("$ wine", *command, flush=True)
    with subprocess.Popen(
        ["wine", *map(str, command)],
        cwd=folder,
        env=os.environ | ENVIRONMENT,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    ) as process:
        assert process.stdin and process.stdout
        process.stdin.close()
        for line in process.stdout:
            print(line.decode("cp1252", "replace").rstrip(), flush=True)
    if process.returncode:
        sys.exit(f"That failed with status {process.returncode}.")


def set_up() -> None:
    if not shutil.which("wine"):
        sys.exit("This needs Wine. On Debian: apt-get install --no-install-recommends wine wine64")
    conda.install(cross.PYTHON, WINDOWS.conda_platform, PYTHON)
    # Unlike pip, uv judges the requirements' markers as Windows would.
    command = ["uv", "pip", "install", "--quiet", f"--target={PYTHON / 'Lib' / 'site-packages'}"]
    command += ["--python-platform=windows", f"--python-version={VERSION}", "--only-binary=:all:"]
    subprocess.run([*command, "pip", "-r", ROOT / "requirements" / "portable.txt"], check=True)
    if not Path(ENVIRONMENT["WINEPREFIX"]).exists():
        wine("wineboot", "--init")
        wine("winecfg", "-v", "win10")


def main(pytest_args: list[str]) -> None:
    wheels = ROOT.glob(f"dist/*-{WINDOWS_TAG}.whl")
    if not (wheel := max(wheels, key=os.path.getmtime, default=None)):
        sys.exit("dist/ has no wheel for Windows. Run `make wheel-windows`.")
    set_up()
    with tempfile.TemporaryDirectory() as name:
        folder, python = Path(name), PYTHON / "python.exe"
        subprocess.run(["cp", "-r", *BESIDE, wheel, folder], cwd=ROOT, check=True)
        install = ["install", "--quiet", "--no-index", "--no-deps", "--force-reinstall", wheel.name]
        wine(python, "-m", "pip", *install, folder=folder)
        wine(python, "-m", "pip", "check", folder=folder)
        if not pytest_args:
            wine(python, "-m", "tools.check_install", folder=folder)
            wine(python, "-m", "examples.demo", folder=folder)
        wine(python, "-m", "pytest", "-nauto", "--dist=worksteal", *pytest_args, folder=folder)


if __name__ == "__main__":
    main(sys.argv[1:])
