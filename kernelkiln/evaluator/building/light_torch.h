// Stands in for torch/extension.h and torch/types.h: tensors, with none of the thousands of operators.
// A source that needs more fails to compile with it, and is built again with the real headers.
#pragma once

#define AT_PER_OPERATOR_HEADERS
#include <ATen/DeviceGuard.h>
#include <ATen/Dispatch.h>
#include <ATen/TensorOperators.h>
#include <ATen/core/Reduction.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/grad_mode.h>

#include <iostream>

#include "light_torch_needs.h"

namespace torch {
using namespace at;
using std::nullopt;
using std::optional;
using Dtype = ScalarType;

inline constexpr Dtype kUInt8 = kByte, kInt8 = kChar, kInt16 = kShort, kInt32 = kInt, kInt64 = kLong;
inline constexpr Dtype kFloat16 = kHalf, kFloat32 = kFloat, kFloat64 = kDouble;
inline constexpr Dtype kU8 = kByte, kI8 = kChar, kI16 = kShort, kI32 = kInt, kI64 = kLong;
inline constexpr Dtype kF16 = kHalf, kF32 = kFloat, kF64 = kDouble;
}  // namespace torch
