"""What a wide run puts in place of torch's operators must give their results."""

from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import scaled_dot_product_attention

from kernelkiln.numerics import wide_run
from kernelkiln.numerics.wide_run import WideRun

ENDS = torch.tensor([8, 8, 32], dtype=torch.int32)


@pytest.mark.parametrize(
    ("a", "b", "ends"),
    [
        ((32, 16), (3, 16, 8), ENDS),
        ((3, 8, 16), (16, 32), ENDS),
        ((8, 32), (32, 16), ENDS),
        ((3, 8, 16), (3, 16, 8), None),
    ],
)
def test_each_layout_of_a_grouped_matmul(a, b, ends):
    a, b = (torch.randint(-2, 3, shape).bfloat16() for shape in (a, b))
    with WideRun(torch.float64):
        wide = torch._grouped_mm(a.double(), b.double(), offs=ends)
    assert wide.dtype == torch.float64 and torch.equal(wide, torch._grouped_mm(a, b, ends).double())


@settings(derandomize=True, max_examples=60, deadline=None)
@given(
    st.integers(1, 3),
    st.integers(1, 3),
    st.integers(1, 3),
    st.sampled_from(["causal", "none", "by_batch", "by_head", "shared"]),
    st.booleans(),
)
def test_attention_by_heads_is_attention(batch, kv_heads, group, masking, shares_keys):
    q = torch.randn(batch, kv_heads * group, 5, 4, dtype=torch.float64)
    k, v = torch.randn(2, 1 if shares_keys else batch, kv_heads, 7, 4, dtype=torch.float64)
    shape = {"by_batch": (batch, 1, 1, 7), "by_head": (kv_heads * group, 5, 7), "shared": (5, 7)}.get(masking)
    options = {"attn_mask": shape and torch.randn(shape, dtype=torch.float64), "is_causal": masking == "causal"}
    whole = scaled_dot_product_attention(q, k, v, **options, scale=0.3, enable_gqa=True)
    with (
        mock.patch.object(wide_run, "MAX_SCORES", 1),
        mock.patch.object(torch, "cat", wraps=torch.cat) as joins,
        WideRun(torch.float64),
    ):
        torch.testing.assert_close(scaled_dot_product_attention(q, k, v, **options, scale=0.3, enable_gqa=True), whole)
    assert joins.call_count >= batch * kv_heads - 1
