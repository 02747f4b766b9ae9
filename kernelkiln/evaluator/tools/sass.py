"""Finds a kernel's main loop in nvdisasm's listing, and says what its instructions are spent on."""

import re
from collections import Counter
from typing import NamedTuple

DISASSEMBLER = "nvdisasm"
LABEL = re.compile(r"\s*(\.L\w+):")
INSTRUCTION = re.compile(r"\s*/\*[0-9a-f]+\*/\s+(?P<predicate>@\S+\s+)?(?P<name>[A-Z][\w.]*)(?P<operands>[^;]*);")
TARGET = re.compile(r"\((\.L\w+)\)")
SPILLS, WGMMA_WAIT = ("LDL", "STL"), "WARPGROUP.DEPBAR"
MAX_LISTED_OPCODES = 10
# With fewer wgmmas in a loop, a wait after each may well be the source's own.
MIN_SERIALISED = 4


class Instruction(NamedTuple):
    name: str
    is_conditional: bool
    loop_start: int | None
    """For a branch to an earlier instruction, that instruction's number."""

    @property
    def opcode(self) -> str:
        return self.name.partition(".")[0]


def read_instructions(listing: str, symbol: str) -> list[Instruction]:
    _, _, code = listing.partition(f"\n.text.{symbol}:")
    found, labels = list[Instruction](), dict[str, int]()
    for line in code.partition("\n.text.")[0].splitlines():
        if label := LABEL.match(line):
            labels[label[1]] = len(found)
        elif match := INSTRUCTION.match(line):
            target = TARGET.search(match["operands"]) if match["name"].startswith("BRA") else None
            found.append(
                Instruction(match["name"], bool(match["predicate"]), labels.get(target[1]) if target else None)
            )
    return found


def main_loop(code: list[Instruction]) -> list[Instruction]:
    """Gives the innermost loop with the most tensor-core instructions. Without any, gives the longest innermost one."""
    spans = [
        range(start, end + 1)
        for end, (*_, start) in enumerate(code)
        # The slow paths of waits lie past the kernel's end, and branch back into it.
        if start is not None and start < end and not any(one[:2] == ("EXIT", False) for one in code[start:end])
    ]

    def mmas(span: range) -> int:
        return sum("MMA" in code[place].opcode for place in span)

    spans = [span for span in spans if mmas(span)] or spans
    innermost = [a for a in spans if not any(a.start < b.start and b.stop <= a.stop for b in spans)]
    chosen = max(innermost, key=lambda span: (mmas(span), len(span)), default=range(0))
    return code[chosen.start : chosen.stop]


def describe(listing: str, symbol: str) -> str | None:
    if not (loop := main_loop(read_instructions(listing, symbol))):
        return None
    counts = Counter(instruction.opcode for instruction in loop)
    listed = dict(counts.most_common(MAX_LISTED_OPCODES)) | {name: n for name, n in counts.items() if "MMA" in name}
    mix = ", ".join(f"{count} {name}" for name, count in listed.items())
    sentences = [f"Its main loop has {len(loop)} SASS instructions, among them {mix}."]
    if spills := sum(counts[name] for name in SPILLS):
        sentences.append(f"{spills} of them load or store local memory, so the spills cost time.")
    wgmmas = sum(count for name, count in counts.items() if name.endswith("GMMA"))
    if MIN_SERIALISED <= wgmmas <= sum(instruction.name.startswith(WGMMA_WAIT) for instruction in loop):
        sentences.append(
            "Each wgmma is waited for before the next starts. ptxas does that if it lacks registers, if a call is not "
            "inlined, or if other code may touch an accumulator between a wgmma and its wait."
        )
    return " ".join(sentences)
