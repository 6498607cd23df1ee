"""Each chunk's own state, in plain torch."""

from anymamba._reference.ssd_chunks import (
    _chunk_cumsum_fwd,
    _chunk_state_fwd,
    chunk_state,
    chunk_state_ref,
    chunk_state_varlen,
)

__all__ = [
    "_chunk_cumsum_fwd",
    "_chunk_state_fwd",
    "chunk_state",
    "chunk_state_ref",
    "chunk_state_varlen",
]
