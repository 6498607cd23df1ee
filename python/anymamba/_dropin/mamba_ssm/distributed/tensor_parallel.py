from anymamba._unsupported import tensor_parallel as ColumnParallelLinear
from anymamba._unsupported import tensor_parallel as RowParallelLinear

__all__ = ["ColumnParallelLinear", "RowParallelLinear"]
