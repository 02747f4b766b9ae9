import ctypes
import struct
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kernelkiln.evaluator.gpu.known_gpus import known_gpu
from kernelkiln.runtime import DeviceFacts, LaunchError, TensorMap
from kernelkiln.runtime.arguments import Packer, convert
from kernelkiln.runtime.launch import Launch, to_dims
from kernelkiln.runtime.signature import Parameter, ParameterKind
from kernelkiln.runtime.sources import Source


@pytest.fixture
def tensors_pass_for_cuda():
    with mock.patch.object(torch.Tensor, "is_cuda", True):
        yield


def one(kind, size, value, pointer=False):
    return convert("k", [Parameter(kind, size, size, pointer)], [value])[0]


@given(st.sampled_from([1, 2, 4, 8]), st.booleans(), st.integers(-(2**65), 2**65) | st.integers(-300, 300))
def test_an_integer_arrives_exactly_or_is_refused(size, signed, value):
    kind, low = (ParameterKind.SIGNED, -(2 ** (8 * size - 1))) if signed else (ParameterKind.UNSIGNED, 0)
    if low <= value < low + 2 ** (8 * size):
        assert int.from_bytes(one(kind, size, value), "little", signed=signed) == value
    else:
        with pytest.raises(LaunchError, match="does not fit"):
            one(kind, size, value)


@given(st.floats(width=32, allow_nan=False))
def test_bfloat16_rounds_as_torch_does(value):
    assert one(ParameterKind.BFLOAT, 2, value) == struct.pack("<h", torch.tensor(value).bfloat16().view(torch.int16))


def test_an_integer_serves_for_a_float():
    assert one(ParameterKind.FLOAT, 4, 3) == struct.pack("<f", 3)


@pytest.mark.parametrize(
    ("kind", "size", "value", "message"),
    [
        (ParameterKind.SIGNED, 4, 2.0, "is int32, but got the float 2.0"),
        (ParameterKind.BOOL, 1, 2, "is bool, but got the int 2"),
        (ParameterKind.FLOAT, 4, 1e300, "does not fit"),
        (ParameterKind.FLOAT, 4, torch.ones(()), "a Tensor"),
        (ParameterKind.OPAQUE, 8, (ctypes.c_int * 3)(), "got 12 bytes"),
    ],
)
def test_a_value_that_would_be_misread_is_refused(kind, size, value, message):
    with pytest.raises(LaunchError, match=message):
        one(kind, size, value)


def test_pointers(tensors_pass_for_cuda):
    x = torch.zeros(8)
    assert one(ParameterKind.FLOAT, 4, None, pointer=True) == bytes(8)
    for kind, size in [
        (ParameterKind.FLOAT, 4),
        (ParameterKind.UNSIGNED, 4),
        (ParameterKind.UNSIGNED, 1),
        (ParameterKind.OPAQUE, 16),
    ]:
        assert one(kind, size, x, pointer=True) == struct.pack("<Q", x.data_ptr())
    for kind, size, value, message in [
        (ParameterKind.SIGNED, 4, x.long(), "torch.int64"),
        (ParameterKind.UNSIGNED, 4, x.long(), "torch.int64"),
        (ParameterKind.FLOAT, 2, x.bfloat16(), "torch.bfloat16"),
        (ParameterKind.OPAQUE, 16, x[1:], "no multiple of 16 bytes"),
        (ParameterKind.FLOAT, 4, x.data_ptr(), "pass the tensor itself"),
    ]:
        with pytest.raises(LaunchError, match=message):
            one(kind, size, value, pointer=True)


@pytest.mark.parametrize(
    ("columns", "box", "swizzle", "message"),
    [(7, (4, 4), 0, "multiples of 16"), (8, (300, 4), 0, "from 1 to 256"), (64, (4, 64), 128, "than the swizzle")],
)
def test_a_tensor_map_that_the_driver_would_refuse(tensors_pass_for_cuda, columns, box, swizzle, message):
    with pytest.raises(LaunchError, match=message):
        TensorMap(torch.zeros(8, columns), box, swizzle)


@pytest.mark.parametrize(
    ("gpu", "change", "message"),
    [
        ("H100", {"grid": (1, 65536, 1)}, "grid="),
        ("H100", {"block": (64, 32, 1)}, "more than 1024 threads"),
        ("H100", {"cluster": (4, 1, 1)}, "no multiple of cluster"),
        ("A100", {"shared_bytes": 200_000}, "0 to 166912 bytes"),
        ("A100", {"cluster": (2, 1, 1)}, "has no clusters"),
        ("8.6", {"arguments": [TensorMap.__new__(TensorMap)]}, "has no TMA"),
    ],
)
def test_launch_limits(gpu, change, message):
    fields = {"grid": (6, 1, 1), "block": (32, 1, 1), "shared_bytes": 0, "cluster": None, "cooperative": False}
    launch = Launch(Source("k.cu", ""), "k", **{"arguments": ()} | fields | change)
    with pytest.raises(LaunchError, match=message):
        launch.check_limits(DeviceFacts(**known_gpu(gpu).model_dump()))


def test_dimensions():
    assert (to_dims("grid", 5), to_dims("grid", [2, 3])) == ((5, 1, 1), (2, 3, 1))
    for bad in (2.5, (), (1, 1, 1, 1), "12"):
        with pytest.raises(LaunchError, match="must be an integer"):
            to_dims("grid", bad)


@given(
    st.sampled_from(
        [
            (kind, size)
            for kind in (ParameterKind.SIGNED, ParameterKind.UNSIGNED, ParameterKind.FLOAT)
            for size in (2, 4, 8)
        ]
        + [(ParameterKind.BOOL, 1)]
    ),
    st.integers(-(2**65), 2**65) | st.integers(-3, 3) | st.floats(allow_nan=False) | st.booleans() | st.none(),
)
def test_the_packer_writes_the_same_bytes_as_convert_or_declines(kind_and_size, value):
    kind, size = kind_and_size
    packed = Packer([Parameter(kind, size, size, False)]).pack([value], 0)
    assert packed is None or packed == one(kind, size, value)


def test_the_packer_takes_only_a_fitting_tensor_on_the_current_device():
    packer, x = Packer([Parameter(ParameterKind.FLOAT, 4, 16, True)]), torch.ones(8)
    assert packer.pack([x], -1) == x.data_ptr().to_bytes(8, "little")
    assert not any(packer.pack(*given) for given in (([x], 0), ([x.int()], -1), ([x[1:]], -1), ([x, x], -1), ([4], -1)))
