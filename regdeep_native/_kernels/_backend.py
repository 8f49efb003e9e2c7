"""Chooses the kernels for a device, and hands them tensors."""

import functools
import os
from typing import NamedTuple

import torch

from .. import _C
from .._C import Rule as Rule
from .._C import Solver as Solver
from .._utils.devices import refuse_mps

CPU_TABLES = _C.cpu_tables

cpu_isa = os.environ.get("REGDEEP_CPU_ISA", "").strip().lower() or next(iter(CPU_TABLES))
if cpu_isa not in CPU_TABLES:
    raise ValueError(
        f"REGDEEP_CPU_ISA must be one that this CPU runs ({', '.join(CPU_TABLES)}), "
        f"got {cpu_isa!r}."
    )


class Backend(NamedTuple):
    table: int
    threads: int  # on a GPU, its multiprocessors
    device: int  # -1 for the CPU kernels
    stream: int

    @property
    def is_cuda(self) -> bool:
        return self.device >= 0


class Gpu(NamedTuple):
    multiprocessors: int
    has_bfloat16: bool


@functools.cache
def gpu(index: int) -> Gpu:
    properties = torch.cuda.get_device_properties(index)
    return Gpu(properties.multi_processor_count, properties.major >= 8)


def select(device: torch.device) -> Backend:
    kind = device.type
    if kind == "cpu":
        # Read on every call: a DataLoader worker sets it to 1 after the fork.
        return Backend(CPU_TABLES[cpu_isa], torch.get_num_threads(), -1, 0)
    if kind != "cuda":
        refuse_mps(device)
        raise ValueError(f"regdeep_native runs on the CPU and on CUDA, got a tensor on {device}.")
    if torch.version.hip:
        raise RuntimeError(
            "This torch is built for ROCm, and regdeep_native has no kernels for AMD GPUs. Move "
            "the tensors to the CPU, or use regdeep_native.reference, which runs on any device."
        )
    if not _C.cuda_table:
        raise RuntimeError(
            f"This build of regdeep_native has no CUDA kernels: {_C.cuda_note}. Move the tensors "
            "to the CPU, or install the CUDA toolkit, put nvcc on PATH or set CUDA_HOME, and "
            "install regdeep_native again with -C cmake.define.REGDEEP_CUDA=ON."
        )
    index = torch.cuda.current_device() if device.index is None else device.index
    # As Triton does. The public current_stream builds a Stream, which takes longer than a launch.
    stream = torch._C._cuda_getCurrentRawStream(index)
    return Backend(_C.cuda_table, gpu(index).multiprocessors, index, stream)


def dense(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """`tensor` as a kernel reads it: contiguous, aligned and in `dtype`."""
    if tensor.dtype != dtype or tensor.is_neg() or not tensor.is_contiguous():
        tensor = tensor.to(dtype).resolve_neg().contiguous()
    return aligned(tensor)


def aligned(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.clone() if tensor.data_ptr() % tensor.element_size() else tensor
