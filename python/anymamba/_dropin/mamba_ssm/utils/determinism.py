from anymamba._determinism import set_deterministic_mode, use_deterministic_mode

__all__ = ["set_deterministic_mode", "use_deterministic_mode"]
