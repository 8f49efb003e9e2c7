"""The GPU check's own logic. `.ci/run` rehearses the whole of it."""

import os
import subprocess
import sys

import pytest

from tools import gpu_check
from tools.steps import Report

from ..emulator.device import emulated_gpu
from ..helpers import ROOT, checkout, linux

pytestmark = [linux, checkout]
ROWS = """
import os, sys, time
hang = lambda: time.sleep(60)
for row, work in [("a", int), ("crash", os.abort), ("b", int), ("hang", hang), ("c", int)]:
    if f"--skip={row}" not in sys.argv:
        print("Running", row)
        work()
        print("done", row)
"""


@pytest.mark.parametrize(
    ("arguments", "message"),
    [([], "sees no GPU"), (["kernel"], "The steps are kernels"), (["--data=nowhere"], "a folder")],
)
def test_it_refuses_before_it_builds(capsys, monkeypatch, arguments, message):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    with pytest.raises(SystemExit):
        gpu_check.main(arguments)
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("target", ["gpu-check", "gpu-papers"])
@pytest.mark.parametrize("named", [[], ["PYTHON=own/python3"]])
def test_make_takes_the_users_python_and_not_that_of_its_environment(tmp_path, target, named):
    for folder in ("own", ".venv/bin"):
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / "python3").write_text('#!/bin/sh\necho "$0 $PATH"\n')
        (tmp_path / folder / "python3").chmod(0o755)
    (tmp_path / "build" / "gpu-check").mkdir(parents=True)
    path = f"{tmp_path / 'own'}:{os.defpath}"
    command = ["make", "-s", "-f", ROOT / "Makefile", target, "DATA=images", *named]
    done = subprocess.run(command, cwd=tmp_path, env={"PATH": path}, capture_output=True, text=True)
    python, seen = done.stdout.split()
    assert python.endswith("own/python3") and seen == path


def test_it_refuses_rocm(capsys, monkeypatch):
    monkeypatch.setattr("torch.version.hip", "6.4")
    with pytest.raises(SystemExit):
        gpu_check.main(["kernels"])
    assert "ROCm" in capsys.readouterr().err


def test_it_finds_the_sanitizer_in_cuda_home(tmp_path, monkeypatch):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin" / "compute-sanitizer").touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    assert gpu_check.find_sanitizer() == str(tmp_path / "bin" / "compute-sanitizer")


def test_it_names_what_is_missing_unless_a_wheel_is_carried(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_check, "WHEELS", tmp_path)
    monkeypatch.setattr("importlib.util.find_spec", lambda name: name not in ("xdist", "sklearn"))
    assert gpu_check.missing(["kernels"], False) == []
    assert gpu_check.missing(["timings", "tests"], True) == ["pytest-xdist"]
    (tmp_path / "pytest_xdist-3.9.0-py3-none-any.whl").touch()
    assert gpu_check.missing(["timings", "tests"], False) == ["scikit-learn (or --data)"]


def test_it_builds_for_the_gpu_at_hand(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_check, "WORK", tmp_path)
    assert any(word.endswith("ARCHITECTURES=89-real") for word in gpu_check.prepare((8, 9)))


def test_each_step_fails_alone_and_is_printed_and_recorded(tmp_path, capsys):
    report = Report(tmp_path / "report.md", tmp_path, 100)
    assert not report.run("bad", ["false"], 0.5) and not report.run("slow", ["sleep", "60"], 0.001)
    assert report.run("good", ["echo", "hello"], 0.5) and report.failed
    for text in (report.path.read_text(), capsys.readouterr().out):
        assert all(part in text for part in ("good: passed", "hello", "bad: FAILED", "out of time"))


def test_a_step_that_runs_out_of_time_still_prints_its_failures(tmp_path):
    report = Report(tmp_path / "report.md", tmp_path, 100)
    script = "import time\ntry: time.sleep(60)\nfinally: print('what failed')"
    assert not report.run("tests", [sys.executable, "-Sc", script], 0.01)
    assert "what failed" in report.path.read_text() and "out of time" in report.results["tests"]


@pytest.mark.parametrize(("named", "slow"), [([], False), (["slow"], True)])
def test_the_slow_tests_run_on_the_gpu_when_they_are_named(tmp_path, monkeypatch, named, slow):
    commands = []
    monkeypatch.setattr(gpu_check, "prepare", lambda capability: [])
    monkeypatch.setattr(gpu_check, "missing", lambda *_: [])
    monkeypatch.setattr(Report, "run", lambda _, name, words, *rest: commands.append(words) or True)
    with emulated_gpu():
        gpu_check.main([*named, f"--report={tmp_path / 'report.md'}"])
    assert any({"--backend=cuda", "--all", "slow"} <= {*words} for words in commands) == slow


@pytest.mark.slow
def test_the_rows_after_a_crash_or_a_hang_still_run(tmp_path):
    report = Report(tmp_path / "report.md", tmp_path, 100)
    assert not report.run("rows", [sys.executable, "-Sc", ROWS], 0.5, patience=2)
    lines = report.logs["rows"].splitlines()
    assert [line for line in lines if line.startswith("done")] == ["done a", "done b", "done c"]
