"""Writes the codebooks of ggml's IQ types beside this script, a byte for each weight.

The numbers are part of those formats, which the ggml authors designed. They come from `gguf`.
Run: pip install gguf==0.19.0 && python extract.py
"""

from pathlib import Path

import numpy as np
from gguf import quants

for kind in (
    quants.IQ1_S,
    quants.IQ2_XXS,
    quants.IQ2_XS,
    quants.IQ2_S,
    quants.IQ3_XXS,
    quants.IQ3_S,
):
    kind.init_grid()  # type: ignore[no-untyped-call]
    entries = np.asarray(kind.grid)
    # IQ1's -1, 0 and 1 are kept unsigned.
    numbers = (entries + 1 if kind is quants.IQ1_S else entries).astype(np.uint8)
    Path(__file__).with_name(f"{kind.__name__.lower()}.bin").write_bytes(numbers.tobytes())
