from anymamba._unsupported import tensor_parallel as all_reduce
from anymamba._unsupported import tensor_parallel as reduce_scatter

__all__ = ["all_reduce", "reduce_scatter"]
