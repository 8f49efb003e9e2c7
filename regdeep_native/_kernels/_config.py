"""What this build can do on this machine."""

import torch

from .. import _C
from . import _backend


def show_config() -> None:
    """Print the instruction set in use, the threads and their pool, and the CUDA status."""
    from .. import __version__

    print(f"regdeep_native {__version__}, torch {torch.__version__}")
    print(f"CPU kernels: {_backend.cpu_isa} (this CPU runs {', '.join(_backend.CPU_TABLES)})")
    print(f"Threads: {_thread_status()}")
    print(f"CUDA kernels: {_cuda_status()}")


def _thread_status() -> str:
    if not _C.thread_pool:
        return "1, because this torch has no OpenMP pool to share"
    return f"{torch.get_num_threads()}, in torch's pool ({_C.thread_pool})"


def _cuda_status() -> str:
    if torch.version.hip:
        return "not used, because this torch is built for ROCm and there are none for AMD GPUs"
    if not _C.cuda_table:
        return f"not built, because {_C.cuda_note}"
    version = f"{_C.cuda_runtime // 1000}.{_C.cuda_runtime % 1000 // 10}"
    built = f"built with CUDA {version} for {_C.cuda_note}"
    if not torch.cuda.is_available():
        return f"{built}; torch sees no GPU"
    return f"{built}; running on {torch.cuda.get_device_name()}"
