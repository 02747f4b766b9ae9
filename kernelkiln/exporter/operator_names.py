"""Renames the `torch.library` operators that a launcher defines.

Their names are global, and a second definition replaces the first, so one export could run another's kernel.
"""

import re

from kernelkiln.records import LAUNCHER_FILE, Kernel

DEFINITION = re.compile(r"""\b(?:custom_op|triton_op|library\.define)\(\s*(?:\w+\s*=\s*)?["'](\w+)::(\w+)["']""")
DIGEST_CHARACTERS = 12


def with_own_operators(kernel: Kernel) -> str:
    """Its launcher, with a digest of the kernel in each such operator's namespace."""
    launcher, suffix = kernel.files[LAUNCHER_FILE], kernel.digest[:DIGEST_CHARACTERS]
    for namespace, name in set(DEFINITION.findall(launcher)):
        uses = rf"""(?<=["']){namespace}(?=::{name}["'])|(?<=\bops\.){namespace}(?=\.{name}\b)"""
        renamed = re.sub(uses, f"{namespace}_{suffix}", launcher)
        # Reached in any other way, it would no longer be found.
        if not re.search(rf"""\bops\.{namespace}\b(?!\.)|["']{namespace}["']""", renamed):
            launcher = renamed
    return launcher
