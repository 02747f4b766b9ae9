"""Right and faulty native kernels, which the emulator and a GPU must judge alike. None can hang."""

from pathlib import Path

from samples import kernel, task_of

DATA = Path(__file__).with_name("data") / "emulation"

GAIN = "self.gain = torch.nn.Parameter(torch.ones(301))"
ROWS = task_of("x.softmax(1) * self.gain", "torch.rand(6, 301)", constructor=GAIN)
ROWS_LAUNCHER = """
y = torch.empty_like(x)
kernels.launch("rows", x, self.gain, y, x.shape[1], grid=len(x), block=128, shared=4 * x.shape[1])
return y
"""
LAST_LOOP = "for (int col = own; col < cols; col += 128) y[col] ="

# What is replaced, by what, and a pattern that the reason must match.
FAULTS = {
    "no shift by the maximum": ("top = tops[0];", "top = 0.f;", "on inputs scaled by 100"),
    "maximum from zero": ("float top = -INFINITY;", "float top = 0.f;", "on inputs scaled by 100|shifted by -1000"),
    "ignores its weights": (" * gain[col]", "", "ignores weights"),
    "drops the tail": ("col < cols;", "col < cols - 1;", "6 values that were never written"),
    "short shuffle": ("int step = 16", "int step = 8", "The output is wrong"),
    "half precision": (LAST_LOOP, f"{LAST_LOOP} (float)(__half)1.001f *", "The output is wrong"),
    "changes its input": (
        "float sum = 0.f;",
        "float sum = 0.f; const_cast<float*>(x)[own] = 0;",
        "changed its input x",
    ),
    "writes past the end": (
        "float sum = 0.f;",
        "float sum = 0.f; if (blockIdx.x == 5 && own == 0) y[cols] = 0;",
        r"line 27: out of bounds: thread 0 writes 4 bytes at byte 7224 of argument 3, a float32\[6, 301\]",
    ),
    "reads past the end": (
        "float top = -INFINITY;",
        "float top = fminf(x[own + 200], x[0]);",
        "line 17: out of bounds: thread 101 reads 4 bytes at byte 7224 of argument 1.*block 5",
    ),
    "reads before the start": (
        "gain[col]",
        "gain[col - 1]",
        "line 34: out of bounds: thread 0 reads 4 bytes at byte -4",
    ),
    "null pointer": ("y += blockIdx.x * cols;", "y = cols > 0 ? nullptr : y;", "line 34: out of bounds.*null or stray"),
    "misaligned vector": (
        "float top = -INFINITY;",
        "float4 v = *reinterpret_cast<const float4*>(x); float top = fmaxf(fmaxf(v.x, v.y), fmaxf(v.z, v.w));",
        "line 17: misaligned access: thread 0 needs an alignment of 16 bytes at byte 1204 of argument 1.*block 1",
    ),
    "static shared overrun": (
        "tops[128]",
        "tops[96]",
        "line 19: out of bounds: thread 96 writes.*shared variable tops",
    ),
    "dynamic shared overrun": ("shared=4 * x.shape[1]", "shared=x.shape[1]", "line 18: out of bounds.*dynamic shared"),
    "no barrier before a read": ("__syncthreads();  // filled", "", "a race: .*tops.* with no barrier between"),
    "no barrier before a write": ("__syncthreads();  // read", "", "line 31: a race: thread 0 writes|line 25: a race"),
    "counts on lockstep": ("__syncthreads();  // halved", "if (half > 16) __syncthreads();", "a race"),
    "barrier that some skip": ("__syncthreads();  // summed", "if (own < 32) __syncthreads();", "a race"),
    "reads unwritten shared memory": (
        "float sum = 0.f;",
        "float sum = 0.f; __shared__ float spare[2]; if (cols < 0) spare[own] = 1; sum += spare[1];",
        "reads shared memory that it has not written",
    ),
    "takes a maximum of unwritten shared memory": (
        "top = tops[0];",
        "__shared__ float spare[2]; if (cols < 0) spare[own] = 1; top = fmaxf(tops[0], spare[1] - 2000);",
        "reads shared memory that it has not written",
    ),
    "failed assertion": ("float sum = 0.f;", "float sum = 0.f; assert(cols % 4 == 0);", r"line 27: assert\(cols % 4"),
}

LANES = "x.view(-1, 32)"
SHUFFLES = (
    "(torch.where(lane % 8 >= 3, w[:, lane - 3], w) + 2 * torch.where(lane % 16 < 11, w[:, (lane + 5) % 32], w)"
    " + 4 * w[:, lane ^ 9] + 8 * w[:, lane // 4 * 4 + 2]).view_as(x)"
)
VOTES = (
    "((n := (h := w > 0.5).sum(1, True)) + (n > 0) + (n == 32) + torch.where(h, 3 * n, 32 - n)).view_as(x).to(x.dtype)"
    " + 100 * (x > 0.5).sum(1, True)"
)
FEATURES = {
    "shuffles": f"(lambda w, lane: {SHUFFLES})({LANES}, torch.arange(32, device=x.device))",
    "votes": f"(lambda w: {VOTES})({LANES})",
    "atomics": "(x.abs().sum(1, True) + x.abs().amax(1, True)).expand_as(x).contiguous()",
    "dynamic_shared": "x.view(-1, 8, 8).mT.reshape(-1, 64)",
    "vectors": "x.view(-1, 4).flip(1).view_as(x)",
    "halves": "x.float().bfloat16().abs().to(x.dtype) - x.float().half().clamp(min=0.25).to(x.dtype)",
    "declarations": "x.flip(1).float().half().to(x.dtype) + x.roll(-1, 1)",
    "mathematics": "2 * (v := x.clamp(-3, 3)).erf() + (1 + v * v).rsqrt() + v.tanh() / 4 + v.clamp(0, 1)"
    " + v.clamp(max=1).exp() + (4 + v).log()",
}


def rows_kernel(old="", new=""):
    cuda = (DATA / "rows.cu").read_text()
    assert not old or (cuda + ROWS_LAUNCHER).count(old) == 1
    members = f"def __init__(self):\n    super().__init__()\n    {GAIN}\n"
    return kernel(ROWS_LAUNCHER.replace(old, new), cuda.replace(old, new), members=members)


def feature_pair(name):
    body = f'y = torch.empty_like(x)\nkernels.launch("{name}", x, y, grid=len(x), block=64, shared=288)\nreturn y'
    return kernel(body, (DATA / "features.cu").read_text()), task_of(FEATURES[name], "torch.rand(5, 64)")
