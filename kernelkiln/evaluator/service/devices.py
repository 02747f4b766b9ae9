"""Chooses which of this machine's GPUs to work on. It asks NVML, which does not start CUDA."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from kernelkiln.errors import InputError
from kernelkiln.evaluator.gpu.memory import CROWDED_SHARE

VISIBLE = "CUDA_VISIBLE_DEVICES"


class Device(NamedTuple):
    number: int
    """The index that nvidia-smi shows."""
    uuid: str
    used_share: float
    processes: int
    model: str = ""

    @property
    def is_idle(self) -> bool:
        """Whether the GPU is unused. Memory counts too, since a container may see none of the host's processes."""
        return not self.processes and self.used_share < CROWDED_SHARE


class DeviceSelection(NamedTuple):
    devices: list[str | None]
    """The names to put in CUDA_VISIBLE_DEVICES. None leaves the choice to CUDA."""
    notes: list[str]


NO_DEVICE = "-1"
WITHOUT_GPU, FIRST_VISIBLE_GPU = DeviceSelection([NO_DEVICE], []), DeviceSelection([None], [])


def list_devices() -> list[Device]:
    try:
        import pynvml

        pynvml.nvmlInit()
    except Exception:  # no package, no driver, or a driver that does not match its library
        return []
    found = []
    for number in range(pynvml.nvmlDeviceGetCount()):
        with contextlib.suppress(pynvml.NVMLError):
            handle = pynvml.nvmlDeviceGetHandleByIndex(number)
            used_share, processes = 0.0, 0
            with contextlib.suppress(pynvml.NVMLError):  # NVML refuses on GB10, and on a GPU that MIG has divided
                memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
                used_share = memory.used / memory.total
            with contextlib.suppress(pynvml.NVMLError):
                processes = len(pynvml.nvmlDeviceGetComputeRunningProcesses(handle))
            uuid, model = pynvml.nvmlDeviceGetUUID(handle), pynvml.nvmlDeviceGetName(handle)
            found.append(Device(number, uuid, used_share, processes, model))
    pynvml.nvmlShutdown()
    return found


def choose_devices(wanted: Sequence[int] = ()) -> DeviceSelection:
    """Chooses the wanted GPUs, busy or not. If none is named: every idle one, or else the emptiest."""
    allowed = _allowed(list_devices())
    if wanted:
        names = {device.number: name for name, device in allowed.items()}
        if missing := [number for number in wanted if number not in names]:
            there = f"Choose from: {', '.join(map(str, names))}." if names else "No GPU can be chosen here."
            limited = f" {VISIBLE} limits the choice." if VISIBLE in os.environ else ""
            raise InputError(f"--devices: there is no GPU {missing[0]} to use. {there}{limited}")
        return DeviceSelection([names[number] for number in dict.fromkeys(wanted)], [])
    if not allowed:
        return FIRST_VISIBLE_GPU
    if idle := [name for name, device in allowed.items() if device.is_idle]:
        busy = ", ".join(str(device.number) for device in allowed.values() if not device.is_idle)
        notes = [f"GPU {busy} is in use by another process, and is left alone."] if busy else []
        return DeviceSelection([*idle], notes)
    name = min(allowed, key=lambda name: allowed[name].used_share)
    return DeviceSelection([name], [f"No GPU is idle, so GPU {allowed[name].number} is shared. Its times may be off."])


def _allowed(devices: Sequence[Device]) -> dict[str, Device]:
    """The usable GPUs by name. The user's own names are kept, so that no worker can get a GPU outside them."""
    if VISIBLE not in os.environ:
        return {device.uuid: device for device in devices}
    allowed, numbers = {}, _cuda_numbers(devices)
    for name in map(str.strip, os.environ[VISIBLE].split(",")):
        named = [own for own in devices if name == numbers.get(own.uuid) or (name[4:] and own.uuid.startswith(name))]
        if len(named) != 1:
            break  # CUDA also stops at the first unknown name. A MIG slice is one, and is left to CUDA
        allowed[name] = named[0]
    return allowed


def _cuda_numbers(devices: Sequence[Device]) -> dict[str, str]:
    """Maps UUIDs to CUDA's indices. NVML counts in bus order, but by default CUDA puts the fastest GPU first."""
    if len({device.model for device in devices}) < 2 or os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID":
        return {device.uuid: str(device.number) for device in devices}
    return {uuid: str(number) for number, uuid in enumerate(uuids_in_cuda_order())}


def uuids_in_cuda_order() -> list[str]:
    """Asks a new process, since CUDA reads CUDA_VISIBLE_DEVICES once. It starts no context on any GPU."""
    unlimited = {name: value for name, value in os.environ.items() if name != VISIBLE}
    command = [sys.executable, "-P", str(Path(__file__).with_name("cuda_order.py"))]
    return subprocess.run(command, env=unlimited, capture_output=True, text=True).stdout.split()
