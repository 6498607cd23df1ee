from anymamba.models import MambaConfig

__all__ = ["MambaConfig"]
