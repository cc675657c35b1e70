"""The pass behind `fuse=True`: large values between a matmul and the reductions that shrink them never exist whole.

| File | Job |
|---|---|
| `_pass.py` | Goes through the regions, and replaces each or reports why not |
| `_regions.py` | Finds the operations around each large value |
| `_softmax.py`, `_attention.py` | Prove that a region is attention, and call the kernel |
| `_masks.py`, `_constants.py` | Take an attention mask apart, and compute what is known of it while tracing |
| `_axes.py`, `_gathers.py` | How an axis passes through each primitive |
| `_chunks.py` | A region as a program for any part of one axis |
| `_choice.py` | Which axis to loop over, and in what chunks |
| `_chunking.py` | Cutting arrays into chunks, visiting those in a scan, and joining the results |
| `_loop.py` | What a visit computes, for the values and for their derivatives |
| `_matmuls.py` | Narrow and cheaper forms of the matmuls within a chunk |
"""

from perfkit.compiler.fuse._loop import is_differentiating_a_chunk
from perfkit.compiler.fuse._pass import fused, may_have_regions

__all__ = ["fused", "is_differentiating_a_chunk", "may_have_regions"]
