from anymamba.modules import Block

__all__ = ["Block"]
