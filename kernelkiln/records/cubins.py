"""Holds compiled Tile kernels. They travel with a run, since a GPU's machine may lack their compiler."""

from typing import Annotated

from pydantic import ConfigDict, Field

from kernelkiln.records.base import Record

CUBIN_PATH = r"sm_\d{2,3}a?/[0-9a-f]{24}\.(cubin|json)"


class Cubins(Record):
    """The cubins of one CUDA file, for any architectures and template arguments."""

    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    source: str = Field(pattern=r"^[0-9a-f]{64}$")
    """A kernel's `cuda_digest`."""
    files: dict[Annotated[str, Field(pattern=f"^{CUBIN_PATH}$")], bytes]
    """The keys are their paths in an export's folder of cubins."""
