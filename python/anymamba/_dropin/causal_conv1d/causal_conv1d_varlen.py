from anymamba import causal_conv1d_varlen_states
from anymamba._reference.conv import causal_conv1d_varlen_states_ref

__all__ = ["causal_conv1d_varlen_states", "causal_conv1d_varlen_states_ref"]
