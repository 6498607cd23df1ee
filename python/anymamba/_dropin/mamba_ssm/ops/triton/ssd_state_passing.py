"""The states passed from chunk to chunk, in plain torch."""

from anymamba._reference.ssd_chunks import _state_passing_fwd, state_passing, state_passing_ref

__all__ = ["_state_passing_fwd", "state_passing", "state_passing_ref"]
