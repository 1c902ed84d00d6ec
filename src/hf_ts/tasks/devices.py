"""The choice of a task's device."""

import torch

from hf_ts.errors import InputError, format_option

type DeviceLike = str | int | torch.device | None


def resolve_device(device: DeviceLike) -> torch.device:
    """Return `device`, with its index, or by default CUDA if it is available and otherwise the CPU.

    As in `transformers.pipeline`, an integer is a GPU's index and -1 is the CPU. Apple's MPS is never chosen or
    accepted, because the models need float64.
    """
    gpu_count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    available = ["cpu", *(["cuda"] if gpu_count else []), *(f"cuda:{index}" for index in range(gpu_count))]
    if device is None:
        name = "cuda" if gpu_count else "cpu"
    elif isinstance(device, int):
        name = "cpu" if device == -1 else f"cuda:{device}"
    else:
        name = "cpu" if str(device) == "cpu:0" else str(device)
    if name not in available:
        raise InputError(
            f"{format_option('device')} is {name!r}, but the available devices are: {', '.join(available)}."
        )
    return torch.device(name)
