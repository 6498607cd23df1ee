"""The parts of upstream that anymamba lacks. Their names import, and using them says so."""

from typing import NoReturn


def mamba3(*args: object, **kwargs: object) -> NoReturn:
    """Stands for Mamba-3's operators."""
    raise NotImplementedError(
        "anymamba does not implement Mamba-3, only Mamba and Mamba-2. It needs upstream's "
        "mamba-ssm package."
    )


def tensor_parallel(*args: object, **kwargs: object) -> NoReturn:
    """Stands for everything in ``mamba_ssm.distributed``."""
    raise NotImplementedError(
        "anymamba does not implement tensor parallelism (process_group). Pass process_group=None, "
        "and use DDP or FSDP to train on several devices."
    )


class Mamba3:
    """Not implemented: constructing it raises."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        mamba3()
