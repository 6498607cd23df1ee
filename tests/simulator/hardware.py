"""Facts about the targets, from the vendors' manuals and independent of the package's own table."""

# EF_AMDGPU_MACH, from LLVM's AMDGPU usage guide.
AMD_PROCESSORS = {
    "gfx701": 0x23,
    "gfx803": 0x2A,
    "gfx900": 0x2C,
    "gfx906": 0x2F,
    "gfx908": 0x30,
    "gfx90a": 0x3F,
    "gfx942": 0x4C,
    "gfx950": 0x4F,
    "gfx1010": 0x33,
    "gfx1030": 0x36,
    "gfx1031": 0x37,
    "gfx1032": 0x38,
    "gfx1035": 0x3D,
    "gfx1100": 0x41,
    "gfx1101": 0x46,
    "gfx1102": 0x47,
    "gfx1103": 0x44,
    "gfx1150": 0x43,
    "gfx1151": 0x4A,
    "gfx1200": 0x48,
    "gfx1201": 0x4E,
}
AMD_LDS = 64 << 10

# Shared memory for one block, after opting in to more than the default.
NVIDIA_SHARED = {
    "sm_60": 48 << 10,
    "sm_70": 96 << 10,
    "sm_75": 64 << 10,
    "sm_80": 163 << 10,
    "sm_86": 99 << 10,
    "sm_90": 227 << 10,
}
NVIDIA_DEFAULT_SHARED = 48 << 10

CARDS = [*AMD_PROCESSORS, *NVIDIA_SHARED]


def wave_width(card):
    return 64 if card.startswith(("gfx7", "gfx8", "gfx9")) else 32


def registers_per_lane(card, threads):
    """The vector registers that each lane may have if one block of `threads` is to fit."""
    if card in ("gfx90a", "gfx942", "gfx950"):
        per_simd = 512  # accumulators included
    elif card in ("gfx1100", "gfx1101", "gfx1151", "gfx1200", "gfx1201"):
        per_simd = 1536
    else:
        per_simd = 256 if wave_width(card) == 64 else 1024
    return per_simd // -(-threads // (4 * wave_width(card)))


def shipped_target(card):
    """The target whose code the card runs."""
    return "sm_80" if card == "sm_86" else card
