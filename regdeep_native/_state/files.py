"""Writes and reads the file: one of `torch.save`, with only tensors and plain values in it."""

import io
import json
import os
import shutil
import uuid
import zipfile
from collections import OrderedDict, defaultdict
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor, nn

from .._kernels import synchronize
from .classes import CONTAINERS
from .recipe import Writer, build
from .stored import check_format

_FORMAT_KEY, _FORMAT = "regdeep_model_format", 1
# What constructors may allocate, in elements: so many for each byte of the file, and some more.
_ELEMENTS_FOR_A_BYTE, _SPARE_ELEMENTS = 4, 2**22
_FOLDER = 0x10  # among a zip entry's attributes

File = str | os.PathLike[str] | IO[bytes]


def save(model: nn.Module, path: File) -> None:
    """Write a module to a file with its constructor's arguments, so that `load` needs no sizes.

    The write is atomic: whatever happens, a file at `path` has its old contents or all of the new
    ones. A pipe, a device or an open file is written to directly.

    Args:
        model: Any module of this package, on any device. It may contain plain layers of `torch.nn`,
            or be an `nn.Sequential` of both.
        path: The file to write, or one that is open in binary mode.

    Raises:
        TypeError: If the model has a class of your own, whose code a file cannot hold.
        OSError: If the file is write-protected, or the disk is full. On Windows, also if
            it is open.

    Examples:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     regdeep_native.save(rbm.RBM(784, 64, "gaussian"), f"{folder}/model.pt")
        ...     regdeep_native.load(f"{folder}/model.pt").n_hidden
        64
    """
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"model must be an nn.Module, got {type(model).__name__}. The order is (model, path)."
        )
    synchronize()
    if not isinstance(path, (str, os.PathLike)):
        _check_open_file(path, "write")
        _write(_contents(model), path)
    elif os.path.exists(path) and not os.path.isfile(path):
        contents = _contents(model)
        with open(path, "wb") as file:
            _write(contents, file)
    else:
        _replace(model, Path(path).resolve())


def _check_open_file(file: Any, method: str) -> None:
    if not hasattr(file, method) or isinstance(file, io.TextIOBase):
        raise TypeError(
            f"path must be a path or a file that is open in binary mode, got {type(file).__name__}."
        )


def _replace(model: nn.Module, target: Path) -> None:
    if not target.parent.is_dir():
        raise FileNotFoundError(f"path must be in a folder that exists, got {target}.")
    if target.exists():
        target.open("ab").close()  # a rename would ignore the file's own permissions
    contents, draft = _contents(model), target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with open(draft, "xb") as file:
            if target.exists():
                shutil.copymode(target, draft)
            _write(contents, file)
            os.fsync(file.fileno())
        os.replace(draft, target)
    finally:
        draft.unlink(missing_ok=True)


def _write(contents: dict[str, Any], file: IO[bytes]) -> None:
    try:
        torch.save(contents, file)
    except RuntimeError as error:
        # After a failed write torch still tries to end the archive, and reports only that.
        if isinstance(error.__context__, (OSError, KeyboardInterrupt)):
            raise error.__context__ from None
        raise
    file.flush()


def load(path: File, device: torch.device | str = "cpu") -> Any:
    """Read a module that `save` wrote. No code from the file runs.

    Args:
        path: The file, or one that is open in binary mode, which is read to its end.
        device: Where to put the module.

    Returns:
        The module, with its dtypes, its frozen parameters and its training mode as they were.

    Raises:
        ValueError: If the file is damaged, is of another kind, or is from a later release.
    """
    device = torch.device(device)
    if isinstance(path, (str, os.PathLike)):
        with open(path, "rb") as file:
            contents, size = _read(file, str(path))
    else:
        _check_open_file(path, "read")
        contents, size = _read(path, "The file")
        path = "The file"
    if not isinstance(contents, dict) or type(contents.get(_FORMAT_KEY)) is not int:
        raise ValueError(
            f"{path} is not a file of regdeep_native.save. If it holds a state dict, make the "
            "model and call its load_state_dict."
        )
    check_format(str(path), contents[_FORMAT_KEY], _FORMAT)
    try:
        model = _rebuild(contents, size)
    except Exception as error:  # from any constructor, given any arguments
        reason = str(error)[:500].rstrip(". ")
        raise ValueError(f"{path} does not describe a valid model: {reason}.") from error
    return model.to(device)


def _read(file: IO[bytes], name: str) -> tuple[Any, int]:
    """The contents, and the size in bytes."""
    if not file.seekable() or file.tell():
        file = io.BytesIO(file.read())
    try:
        size = _check_archive(file)
        return torch.load(file, map_location="cpu", weights_only=True), size
    except Exception as error:  # each reader has its own kinds
        cause = "is cut short, is damaged, or is not a file of regdeep_native.save"
        raise ValueError(f"{name} {cause}.") from error


def _contents(model: nn.Module) -> dict[str, Any]:
    writer = Writer()
    writer.add(model)
    state = model.state_dict(keep_vars=True)
    for name, value in state.items():  # in place, since it carries its layers' versions
        state[name] = writer.store(value) if isinstance(value, Tensor) else value
    recipe = {
        "modules": writer.nodes,
        "evaluating": [name for name, module in model.named_modules() if not module.training],
        "frozen": [name for name, value in model.named_parameters() if not value.requires_grad],
        # A dictionary layer learns buffers, and so has a flag of its own.
        "frozen_layers": [
            name for name, m in model.named_modules() if not getattr(m, "_requires_grad", True)
        ],
    }
    contents = {
        _FORMAT_KEY: _FORMAT,
        "recipe": json.dumps(recipe),
        "tensors": writer.tensors,
        "state_dict": state,
    }
    # A file that would not load must never replace one that does.
    values = [t for t in (*writer.tensors, *state.values()) if isinstance(t, Tensor)]
    try:
        _rebuild(contents, sum({t.data_ptr(): t.nbytes for t in values}.values()))
    except Exception as error:
        raise ValueError(
            "model cannot be saved, since its constructor's arguments no longer describe it. "
            f"Store model.state_dict() with torch.save. To build it again gave: {error}"
        ) from error
    return contents


def _check_archive(file: IO[bytes]) -> int:
    """Returns the file's size. torch checks no checksum, and would inflate any claimed size."""
    size = file.seek(0, os.SEEK_END)
    with zipfile.ZipFile(file) as archive:
        if sum(member.file_size for member in archive.infolist()) > size:
            raise ValueError("its parts claim more bytes than it has")
        # No checksum covers these fields. torch leaves a part that is marked as a folder unread.
        for member in archive.infolist():
            if member.external_attr & _FOLDER or member.file_size != member.compress_size:
                raise ValueError(f"the entry of {member.filename} is not as torch writes it")
        # With set_crc32_options(False), torch writes zeros.
        if any(member.CRC for member in archive.infolist()) and archive.testzip() is not None:
            raise ValueError("a checksum is wrong")
    file.seek(0)
    return size


def _rebuild(contents: dict[str, Any], size: int) -> nn.Module:
    recipe, state = json.loads(contents["recipe"]), contents["state_dict"]
    for tensor in (*contents["tensors"], *state.values()):
        if isinstance(tensor, Tensor) and not (
            tensor.layout == torch.strided
            and not tensor.is_meta
            and tensor.nbytes <= tensor.untyped_storage().nbytes()
        ):
            raise ValueError(
                f"a tensor claims the shape {tuple(tensor.shape)}, and lacks the values"
            )
    budget = _ELEMENTS_FOR_A_BYTE * size + _SPARE_ELEMENTS
    # A tied weight is stored once, but each of its layers first makes its own.
    tied = sum(tensor.numel() for tensor in state.values() if isinstance(tensor, Tensor))
    model = build(recipe["modules"], contents["tensors"], budget, budget + tied)
    _load_state(model, state, getattr(state, "_metadata", {}))
    evaluating, frozen = set(recipe["evaluating"]), set(recipe["frozen"])
    for name, module in model.named_modules():
        module.training = name not in evaluating
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name not in frozen)
    for name in recipe.get("frozen_layers", []):
        model.get_submodule(name).requires_grad_(False)
    return model


def _load_state(module: nn.Module, state: dict[str, Any], versions: dict[str, Any]) -> None:
    """`load_state_dict`, which for a container would search all keys again for each layer."""
    if type(module) not in CONTAINERS:
        own: Any = OrderedDict(state)
        # torch notes `assign` in the layers' versions, from where it would get into the file.
        own._metadata = {name: dict(version) for name, version in versions.items()}
        module.load_state_dict(own, assign=True)
        return
    states, layer_versions = _by_layer(state), _by_layer(versions)
    if unknown := states.keys() - module._modules.keys():
        raise ValueError(f"it has values for {min(unknown)!r}, which is no layer")
    for name, layer in module._modules.items():
        if layer is not None:
            _load_state(layer, states[name], layer_versions[name])


def _by_layer(entries: dict[str, Any]) -> dict[str, dict[str, Any]]:
    layers = defaultdict[str, dict[str, Any]](dict)
    for key, value in entries.items():
        layer, _, rest = key.partition(".")
        layers[layer][rest] = value
    return layers
