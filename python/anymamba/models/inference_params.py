"""The state that cached generation carries from call to call."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor


@dataclass
class InferenceParams:
    """The layers' caches, and how far they are filled. The caller advances ``seqlen_offset``.

    Attributes:
        seqlen_offset: tokens already in the caches. At 0, a call starts afresh.
        batch_size_offset: the cache row of a call's first sequence.
        key_value_memory_dict: each layer's cache, by ``layer_idx``. Layers add missing ones.
        lengths_per_sample: ``(batch,)`` integers on the device. If set, attention takes each row's
            position from it, which a captured graph needs.
    """

    max_seqlen: int
    max_batch_size: int
    seqlen_offset: int = 0
    batch_size_offset: int = 0
    key_value_memory_dict: dict[int, Any] = field(default_factory=dict)
    lengths_per_sample: Tensor | None = None

    def reset(self, max_seqlen: int, max_batch_size: int) -> None:
        """Start again at position 0, keeping the caches' memory."""
        self.max_seqlen = max_seqlen
        self.max_batch_size = max_batch_size
        self.seqlen_offset = 0
        if self.lengths_per_sample is not None:
            self.lengths_per_sample.zero_()
