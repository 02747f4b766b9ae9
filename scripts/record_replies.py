"""Makes a run's replies the ones that `--model recorded` plays back: record_replies.py RUN"""

import sys

from kernelkiln import open_run
from kernelkiln.pipeline.llm.recorded import RECORDINGS, record

if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    for name, part in open_run(sys.argv[1]).tasks.items():
        lines = [recording.model_dump_json() + "\n" for recording in record(part)]
        (RECORDINGS / f"{name}.jsonl").write_text("".join(lines), encoding="utf-8")
        print(f"{name}: {len(lines)} replies")
