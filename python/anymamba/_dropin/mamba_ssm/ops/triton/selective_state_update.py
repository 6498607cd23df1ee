"""One decode step."""

from anymamba._ops.state_update import selective_state_update
from anymamba._reference.state_update import selective_state_update_ref

__all__ = ["selective_state_update", "selective_state_update_ref"]
