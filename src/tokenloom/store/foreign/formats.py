"""Tells which format a file has, and refuses one that holds no ids."""

import re
import warnings

import numpy as np

from tokenloom.errors import TokenloomError, TokenloomWarning, printable
from tokenloom.storage.input_file import InputFile
from tokenloom.store.foreign import bare, datatrove, llmc, megatron, npy
from tokenloom.store.foreign.file import TokenFile, read_bytes

_BARE = ("bin", "nanogpt", "olmo")
_SAMPLE = 4096
_OTHER_CONTENT = {
    rb"\x1f\x8b\x08|\x28\xb5\x2f\xfd|\xfd7zXZ\x00|BZh[1-9]1AY": "compressed. Decompress it: ids are read in place",
    rb"PK\x03\x04": "a zip archive, as torch.save and numpy.savez write. Save the ids with numpy's tofile",
    rb"PAR1|ARROW1|\x89HDF|GGUF": "a Parquet, Arrow, HDF5 or GGUF file. Save the ids with numpy's tofile",
    rb"\x80[\x04\x05]\x95..\x00\x00\x00\x00\x00\x00": "a pickle. Save the ids with numpy's tofile",
    re.escape(megatron.MAGIC): "a Megatron index. Name it PREFIX.idx, beside PREFIX.bin",
    rb"version https://git-lfs": "a Git LFS pointer. Run `git lfs pull`",
}


def read_token_file(data: InputFile, format: str | None, dtype: str | None) -> TokenFile:
    """Opens a file of any format. Its header or index decides, and a `format` or `dtype` that differs is refused."""
    head = read_bytes(data, 0, _SAMPLE)
    marked = "npy" if head.startswith(npy.MAGIC) else "llmc" if llmc.has_magic(head) else None
    if marked and format not in (None, marked) and not (marked == "npy" and format in _BARE):
        raise TokenloomError(f"{data.name}: has the header of format {marked}, not {format}. Leave format out.")
    named = "megatron" if megatron.index_of(data) else "datatrove" if data.path.endswith(".ds") else "bin"
    match marked or format or named:
        case "npy":
            found = npy.read(data)
        case "llmc":
            found = llmc.read(data)
        case "megatron":
            found = megatron.read(data)
        case "datatrove":
            found = datatrove.read(data, dtype)
        case _:
            if format is None:
                _refuse_other_content(data, head, dtype)
            found = bare.read(data, dtype or ("uint16" if format == "nanogpt" else None))
    if dtype not in (None, found.dtype):
        raise TokenloomError(f"{data.name}: says that its ids are {found.dtype}, not {dtype}. Leave dtype out.")
    if found.format in ("bin", "datatrove"):
        _warn_of_wrong_width(found, head)
    return found


def _refuse_other_content(data: InputFile, head: bytes, dtype: str | None) -> None:
    unless = "If it does hold bare ids, set tokens: {format: bin}."
    for pattern, what in _OTHER_CONTENT.items():
        if re.match(pattern, head, re.DOTALL):
            raise TokenloomError(f"{data.name}: is {what}. {unless}")
    # The high bytes of real ids soon include a control character.
    text = head.decode(errors="replace")[:-3]
    if dtype not in ("uint8", "int8") and len(head) >= 32 and not re.search("[\x00-\x08\x0e-\x1f\ufffd]", text):
        raise TokenloomError(f"{data.name}: is text. To tokenize it, list it under files. {unless}")


def _warn_of_wrong_width(found: TokenFile, head: bytes) -> None:
    """Nothing in such a file says how wide its ids are, but a wrong guess leaves a pattern."""
    halves = np.frombuffer(head[: len(head) // 4 * 4], "<u2").reshape(-1, 2)
    if len(halves) < 32:
        return
    if found.itemsize == 2 and halves[:, 1].max() < 4 and halves[:, 0].max() >= 32:
        why = "every second id is near 0, as when uint32 is read as uint16"
    elif found.itemsize == 4 and halves[:, 1].max() >= 64:
        why = "it has ids past 4 million, as when uint16 is read as uint32"
    else:
        return
    warnings.warn(printable(f"{found.data.name}: {why}. Check dtype."), TokenloomWarning, stacklevel=3)
