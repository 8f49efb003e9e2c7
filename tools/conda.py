"""Fetches packages from conda-forge, for any system. A folder that has been filled is kept."""

import asyncio
import shutil
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any

import rattler
from rattler.package_streaming import download_and_extract


async def _solve(spec: str, platform: rattler.Subdir) -> list[rattler.RepoDataRecord]:
    # What the solver is told of the system that the packages are for.
    system = [each.into_generic() for each in rattler.VirtualPackage.detect()]
    if platform != rattler.Subdir.current():
        name = rattler.PackageName("__win" if platform.is_windows else "__osx")
        system = [
            rattler.GenericVirtualPackage(name, rattler.Version("11"), rattler.BuildString("0"))
        ]
    return await rattler.solve(
        ["conda-forge"],
        [spec],
        platforms=[platform, "noarch"],
        virtual_packages=system,
    )


def _fill_once(folder: Path, fill: Callable[[], Coroutine[Any, Any, None]]) -> Path:
    if not (done := folder / ".complete").exists():
        shutil.rmtree(folder, ignore_errors=True)
        asyncio.run(fill())
        done.touch()
    return folder


def unpack(spec: str, platform: str, folder: Path) -> Path:
    """The files of one package, without what it depends on."""

    async def fill() -> None:
        records = await _solve(spec, rattler.Subdir(platform))
        (record,) = (each for each in records if each.name.normalized == spec.split()[0])
        await download_and_extract(rattler.Client(), record.url, folder, record.sha256)

    return _fill_once(folder, fill)


def install(spec: str, platform: str | None, folder: Path) -> Path:
    """An environment that can run, for this system unless `platform` names another."""
    subdir = rattler.Subdir(platform) if platform else rattler.Subdir.current()

    async def fill() -> None:
        await rattler.install(
            await _solve(spec, subdir), folder, platform=subdir, show_progress=False
        )

    return _fill_once(folder, fill)
