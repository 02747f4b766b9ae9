import math

import torch
from hypothesis import given
from hypothesis import strategies as st

from kernelkiln.evaluator.gpu.shared_buffer import REDZONE_BYTES, SharedBuffer, buffer_bytes
from kernelkiln.records import Argument, ShapeFacts, TaskFacts, TensorFacts


@st.composite
def tensors(draw):
    shape, dtype = (
        draw(st.lists(st.integers(0, 41).filter(lambda side: side % 2 or not side), max_size=3)),
        draw(st.sampled_from(["bool", "bfloat16", "int64"])),
    )
    size = math.prod(shape) * getattr(torch, dtype).itemsize
    return TensorFacts(shape=shape, strides=torch.empty(shape).stride(), dtype=dtype, size_bytes=size)


@given(st.lists(tensors(), max_size=4), st.lists(tensors(), min_size=1, max_size=3))
def test_the_buffer_is_whole_gpu_pages_and_its_tensors_are_aligned_and_apart(inputs, outputs):
    facts = ShapeFacts(
        name="s",
        constructor_arguments="[]",
        inputs=[Argument(name="x", tensor=tensor) for tensor in inputs],
        state={},
        outputs=outputs,
        returns_tensor=False,
        has_modes=False,
    )
    total, spans = buffer_bytes(TaskFacts(shapes={"s": facts})), []

    def slicer(offset, size):
        spans.append((offset, offset + size))
        return torch.zeros(size, dtype=torch.uint8)

    buffer = SharedBuffer(facts, slicer, torch.device("cpu"))
    assert total > 0 and total % 2**21 == 0
    assert [tuple(tensor.shape) for tensor in buffer.inputs] == [tensor.shape for tensor in inputs]
    assert all(start % 512 == 0 for start, end in spans if end - start != REDZONE_BYTES)
    edges = [*(edge for span in spans for edge in span), total]
    assert edges == sorted(edges)
