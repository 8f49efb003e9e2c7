"""Build for this machine's GPU, check and time the CUDA kernels, and write one report.

It needs nvcc, and no network. Each Python package that it names may be installed, or may be a wheel
in build/wheels. The steps, the most telling first:

  kernels    each kernel once against its reference implementation
  timings    each benchmark row beside its eager peers
  tests      the test suite, in parallel
  compiled   the main rows beside torch.compile
  memcheck   the small tests under compute-sanitizer, if it is on PATH or in the toolkit
  racecheck  the same
  slow       only if named: the slow tests, such as opcheck, Inductor, large images and the demo
"""

import argparse
import importlib.util
import os
import shutil
import sys
from pathlib import Path

from . import sanitize
from .steps import Report

ROOT = Path(__file__).resolve().parents[1]
WORK = ROOT / "build" / "gpu-check"
WHEELS = ROOT / "build" / "wheels"
STEPS = ("kernels", "timings", "tests", "compiled", "memcheck", "racecheck", "slow")
# Module: distribution.
_ALWAYS = {"torch": "torch", "numpy": "numpy", "tqdm": "tqdm", "pybind11": "pybind11"}
_ALWAYS |= {"psutil": "psutil", "scikit_build_core": "scikit-build-core"}
_TESTING = {"pytest": "pytest", "xdist": "pytest-xdist", "hypothesis": "hypothesis"}
# An editable install would come before the build that is being checked.
_SITE = """import sys
sys.meta_path[:] = [f for f in sys.meta_path if "regdeep_native" not in type(f).__module__]
"""


def missing(steps: list[str], has_data: bool) -> list[str]:
    """What the steps need and lack, so that it is known before any time is spent."""
    needed = dict(_ALWAYS)
    if {"tests", "memcheck", "racecheck", "slow"} & {*steps}:
        needed |= _TESTING
    if {"timings", "compiled"} & {*steps} and not has_data:
        needed["sklearn"] = "scikit-learn (or --data)"
    carried = {wheel.name.split("-")[0].lower().replace("_", "-") for wheel in WHEELS.glob("*.whl")}
    return [
        name
        for module, name in needed.items()
        if not importlib.util.find_spec(module) and name.split()[0] not in carried
    ]


def prepare(capability: tuple[int, int] | None) -> list[str]:
    """Lays out the tests beside an install, away from the checkout. Returns the build command.

    Without a capability, it takes the build and the settings of `make build`.
    """
    for folder in ("tests", "benchmarks", "examples", "tools", "docs"):
        shutil.rmtree(WORK / folder, ignore_errors=True)
        shutil.copytree(ROOT / folder, WORK / folder)
    shutil.copy(ROOT / "README.md", WORK)
    (WORK / "pytest.ini").write_text("[pytest]\ntestpaths = tests\n")
    (WORK / "site").mkdir(exist_ok=True)
    (WORK / "site" / "sitecustomize.py").write_text(_SITE)
    settings = [f"build-dir={ROOT / 'build' / 'dev'}"]
    if capability:
        settings = [f"build-dir={WORK / 'cmake'}", "cmake.define.REGDEEP_CUDA=ON"]
        settings += ["cmake.define.REGDEEP_CUDA_ARCHITECTURES={}{}-real".format(*capability)]
    return [
        sys.executable, "-m", "pip", "install", "--no-index", "--no-deps", "--no-build-isolation",
        "--upgrade", f"--target={WORK / 'site'}", *(f"--config-settings={s}" for s in settings),
        str(ROOT), *map(str, WHEELS.glob("*.whl")),
    ]  # fmt: skip


def find_sanitizer() -> str | None:
    """compute-sanitizer, on PATH or in a toolkit's folder."""
    toolkits = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda"]
    folders = [Path(toolkit, "bin") for toolkit in toolkits if toolkit]
    if nvcc := shutil.which("nvcc"):
        folders.append(Path(nvcc).resolve().parent)
    path = os.pathsep.join([*os.get_exec_path(), *map(str, folders)])
    return shutil.which("compute-sanitizer", path=path)


def run_steps(report: Report, steps: list[str], data: Path | None, rehearse: bool) -> None:
    paths = [str(WORK / "site"), *filter(None, [os.environ.get("PYTHONPATH")])]
    env = {"PYTHONPATH": os.pathsep.join(paths)}
    module = [sys.executable, "-m"]
    pytest = [*module, "pytest", "-q", "--tb=short", "--show-capture=no"]
    pytest += ["--backend=emulated-shuffled" if rehearse else "--backend=cuda"]
    workers = [f"-n{min(8, len(os.sched_getaffinity(0)))}", "--dist=worksteal"]
    bench = ["benchmarks", "--device=cuda", *([f"--data={data.resolve()}"] if data else [])]
    bench += ["--rounds=2", "--small"] if rehearse else ["--rounds=5"]
    sanitizers = dict.fromkeys(("memcheck", "racecheck"), ([*pytest, "-m", "small"], env))
    if rehearse:
        from tests.emulator import library

        # The emulator's stand-ins: AddressSanitizer, and blocks that are shuffled and interleaved.
        few = [f"tests/ops/test_gibbs.py::{test}" for test in ("test_clamp", "test_many_chains")]
        plain = f"--emulator={library.variant('plain')}"
        env["REGDEEP_EMULATOR"] = str(library.variant("plain"))
        asan = [f"--emulator={library.variant('asan')}", "--capture=no"]
        sanitizers["memcheck"] = [*pytest, "-m", "small", *asan], env | sanitize.environment()
        pytest, module = [*pytest, plain, *few], [*module, "tests.emulator"]
        sanitizers["racecheck"] = [*pytest, "-m", "small"], env
    else:
        sanitizer = find_sanitizer()
        # Without torch's cache, each tensor is an allocation whose bounds the tool knows.
        uncached = env | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
        options = ["--error-exitcode=1", "--target-processes=all", "--kernel-name=kns=regdeep"]
        sanitizers = {
            tool: ([str(sanitizer), f"--tool={tool}", *options, *command, *workers], uncached)
            for tool, (command, _) in sanitizers.items()
            if sanitizer
        }

    for step in steps:
        # What is left is shared among the steps to come, with some to spare for this one.
        share = min(1.0, 2 / (len(steps) - steps.index(step)))
        if step == "kernels":
            report.run(step, [*module, "tools.check_install", "--device=cuda"], share, env, 60)
        elif step == "timings":
            report.run(step, [*module, *bench, "--no-compile"], share, env, 90)
        elif step in ("tests", "slow"):
            chosen = ["--all", "-m", "slow"] if step == "slow" else []
            report.run(step, [*pytest, *chosen, *workers], share, env | {"OMP_NUM_THREADS": "2"})
        elif step == "compiled":
            report.run(
                step, [*module, *bench, "bilateral-256", "gibbs-100", "gibbs-4096"], share, env, 300
            )
        elif step in sanitizers:
            report.run(step, sanitizers[step][0], share, sanitizers[step][1])
        else:
            report.record(step, "skipped: compute-sanitizer is not on PATH or in the toolkit")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        "make gpu-check", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("steps", nargs="*", help="by default all but slow; the build is kept")
    parser.add_argument("--report", type=Path, default=ROOT / "out" / "gpu-check.md")
    parser.add_argument("--seconds", type=float, default=570, help="for all steps (default: 570)")
    parser.add_argument("--data", type=Path, metavar="DIR", help="MNIST, for the benchmarks")
    parser.add_argument("--rehearse", action="store_true", help="on the emulator, at small sizes")
    args = parser.parse_args(argv)
    if unknown := [step for step in args.steps if step not in STEPS]:
        parser.error(f"no step is called {unknown[0]!r}. The steps are {', '.join(STEPS)}")
    steps = [step for step in STEPS if step in (args.steps or STEPS[:-1])]
    if args.data and not args.data.is_dir():
        parser.error(f"--data must be a folder, got {args.data}")
    if lacking := missing(steps, bool(args.data)):
        parser.error(f"these are neither installed nor in build/wheels: {', '.join(lacking)}")

    capability, machine = None, "the emulator"
    if not args.rehearse:
        import torch

        if torch.version.hip:
            parser.error("this torch is built for ROCm, and the kernels are for NVIDIA GPUs")
        if not torch.cuda.is_available():
            parser.error(
                f"torch {torch.__version__} of {sys.executable} sees no GPU. Name a Python whose "
                "torch does (make gpu-check PYTHON=...), or pass --rehearse to use the emulator"
            )
        capability = torch.cuda.get_device_capability()
        machine = f"{torch.cuda.get_device_name()}, torch {torch.__version__}"
    report = Report(args.report, WORK, args.seconds)
    report.record("machine", machine)
    if report.run("build", prepare(capability), 0.7):
        run_steps(report, steps, args.data, args.rehearse)
    print(f"\n{report.summary()}\nWrote {args.report}")
    if report.failed:
        sys.exit(1)


if __name__ == "__main__":
    main()
