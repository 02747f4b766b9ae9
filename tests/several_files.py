"""A task with neighbours and data files, as a user would lay it out."""

import io
import shutil

import numpy as np
import torch
from safetensors.torch import save
from samples import stand_in_kernel

from kernelkiln.tasks import data_files
from kernelkiln.tasks.task_reader import read_task
from kernelkiln.tasks.task_writer import write_task

SOURCE = '''\
"""Scales and shifts."""
from __future__ import annotations
import json, os, sys
from pathlib import Path

import torch
from safetensors.torch import load_file

sys.path.insert(0, os.path.dirname(__file__))
import helpers, layers.affine

BUFFERS = load_file(Path(__file__).with_name("buffers.safetensors"))
CONFIG = json.loads(open(f"{Path(__file__).parent}/config.json").read())


class Model(layers.affine.Affine):
    def __init__(self):
        super().__init__(BUFFERS["shift"].clone(), CONFIG["sign"] * helpers.SCALE)


def get_inputs():
    return [torch.randn(4, 8)]


def get_init_inputs():
    return []
'''
AFFINE = """\
import torch
from . import ops
from .. import helpers


class Affine(torch.nn.Module):
    def __init__(self, shift, scale):
        super().__init__()
        self.register_buffer("shift", shift)
        self.scale = scale

    def forward(self, x):
        return ops.affine(x, self.scale, self.shift)
"""
HELPERS = """\
import pathlib, numpy, torch
torch.set_printoptions(precision=1)
SCALE = float(numpy.load(pathlib.Path(__file__).parent / "tables" / "scale.npy"))
"""
SHIFT = torch.arange(8.0)
KERNEL = stand_in_kernel(
    "import helpers\nfrom layers.ops import affine\nreturn affine(x, -helpers.SCALE, self.shift)",
    members='def __init__(self):\n    super().__init__()\n    self.register_buffer("shift", torch.zeros(8))\n',
)


def write_files(folder, scale):
    """Writes a task that computes SHIFT - scale * x."""
    np.save(table := io.BytesIO(), scale)
    code = {"task.py": SOURCE, "helpers.py": HELPERS, "layers/affine.py": AFFINE, "layers/__init__.py": ""}
    code["layers/ops.py"] = "def affine(x, scale, shift):\n    return x * scale + shift\n"
    data = {"buffers.safetensors": save({"shift": SHIFT}), "config.json": '{"sign": -1}'}
    write_task(folder, code | data | {"tables/scale.npy": table.getvalue()})
    return folder


def task_with_files(folder, scale):
    return read_task(write_files(folder, scale))


def move_to_another_machine(folder):
    """Leaves a run as the only holder of the files of the task in `folder`."""
    shutil.rmtree(folder)
    data_files._offers.clear()
