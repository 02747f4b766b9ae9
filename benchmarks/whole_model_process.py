"""One variant of whole_model.py, in a process without kernelkiln: whole_model_process.py WORKLOAD.py VARIANT FOLDER

VARIANT is JSON: null, the arguments of `model.compile`, or the name of an export in FOLDER to apply.
"""

import importlib
import json
import sys
import time
from pathlib import Path

import torch

WARM_RUNS = 4


def main(file: Path, variant: object, folder: str) -> None:
    answers, sys.stdout = sys.stdout, sys.stderr
    sys.modules["kernelkiln"] = None  # type: ignore[assignment]
    sys.path[:0] = str(file.parent), folder
    if torch.cuda.is_available():
        torch.set_default_device("cuda")
    workload = importlib.import_module(file.stem)
    model = workload.get_model()
    if isinstance(variant, str):
        package = importlib.import_module(variant)
        package.set_strict(torch.cuda.is_available())
        package.apply(model)
    elif isinstance(variant, dict):
        model.compile(**variant)

    def time_us() -> float:
        began = time.perf_counter()
        torch.manual_seed(0)
        workload.run(model)
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        return (time.perf_counter() - began) * 1e6

    for _ in range(WARM_RUNS):
        time_us()
    for _ in sys.stdin:
        print(time_us(), file=answers, flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), json.loads(sys.argv[2]), sys.argv[3])
