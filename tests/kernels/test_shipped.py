"""The packs that ship are current, whole, and loadable by the oldest runtimes that we support."""

import functools
import io
import re

import pytest
from elftools.elf.elffile import ELFFile

from anymamba import _core
from anymamba._native import PACK_DIR
from tests.simulator import hardware
from tools.kernels import packs
from tools.kernels.amd import CodeObject
from tools.kernels.build import build
from tools.kernels.sources import targets, units

AMD = [name for name, target in targets().items() if target.vendor == "hip"]
CUBINS = [name for name, target in targets().items() if target.extension == "cubin"]
PTX = [name for name, target in targets().items() if target.extension == "ptx"]

# In e_flags, two bits each say that a mode is unsupported (0), any (1), off (2) or on (3).
XNACK_OR_SRAMECC_IS_FIXED = 0xA00


@functools.cache
def members(pack):
    return dict(_core.read_pack(PACK_DIR / pack))


def shipped(name):
    """Each of the target's units, with its code object as the package itself unpacks it."""
    target = targets()[name]
    found = units(target)
    assert found
    return [
        (unit, members(f"{unit.name}.{target.family}.tar.xz")[unit.object_path]) for unit in found
    ]


def test_no_pack_is_stale_missing_or_extra():
    assert packs.problems(PACK_DIR) == [], "refresh them with: python -m tools.kernels pack"


def test_the_packs_fit_their_budget():
    assert 0 < sum(path.stat().st_size for path in PACK_DIR.glob("*.tar.xz")) <= packs.BUDGET


def test_every_amd_target_is_known_to_the_tests():
    assert set(AMD) == set(hardware.AMD_PROCESSORS)


@pytest.mark.parametrize("name", AMD)
def test_an_amd_object_is_version_4_for_its_exact_target(name):
    for unit, image in shipped(name):
        code = CodeObject.parse(image)
        assert code.version == 4
        assert code.target == f"amdgcn-amd-amdhsa--{name}"
        assert code.flags & 0xFF == hardware.AMD_PROCESSORS[name]
        assert code.flags & XNACK_OR_SRAMECC_IS_FIXED == 0
        assert code.kernels.keys() == unit.max_threads.keys()
        assert code.symbols >= {f"{kernel}.kd" for kernel in unit.max_threads}
        for kernel, threads in unit.max_threads.items():
            check_resources(name, code.kernels[kernel], threads)


def check_resources(card, note, threads):
    planned_lds = next(t["shared_limit"] for t in _core.kernel_targets() if t["name"] == card)
    context = f"{note['.name']} on {card}"
    assert note[".wavefront_size"] == hardware.wave_width(card) == targets()[card].wave, context
    assert note[".max_flat_workgroup_size"] == threads, context
    assert note[".private_segment_fixed_size"] == 0, context
    assert not note.get(".uses_dynamic_stack"), context
    assert note[".group_segment_fixed_size"] + planned_lds <= hardware.AMD_LDS, context
    assert note[".vgpr_count"] <= hardware.registers_per_lane(card, threads), context
    # HIP 5.2 fills in fewer hidden arguments than later releases do.
    assert [argument[".value_kind"] for argument in note[".args"]] == ["by_value"], context
    assert note[".kernarg_segment_size"] <= 4096, context


@pytest.mark.parametrize("name", CUBINS)
def test_a_cubin_is_for_its_target_and_has_every_kernel(name):
    for unit, image in shipped(name):
        elf = ELFFile(io.BytesIO(image))
        # From version 8 of the format, the target is in the second byte of the flags.
        shift = 8 if elf["e_ident"]["EI_ABIVERSION"] >= 8 else 0
        assert f"sm_{elf['e_flags'] >> shift & 0xFF}" == name
        symbols = elf.get_section_by_name(".symtab").iter_symbols()
        assert {symbol.name for symbol in symbols} >= unit.max_threads.keys()


@pytest.mark.parametrize("name", PTX)
def test_ptx_is_for_its_target_and_has_every_kernel(name):
    for unit, image in shipped(name):
        text = image.decode()
        assert re.findall(r"^\.target sm_(\d+)", text, re.M) == [name.removeprefix("compute_")]
        assert set(re.findall(r"\.entry (\w+)", text)) == unit.max_threads.keys()


@pytest.mark.parametrize("name", ["gfx942", "gfx1101", "sm_90", "compute_50"])
def test_a_sample_rebuilt_from_source_is_byte_identical(name):
    unit, image = sorted(shipped(name), key=lambda pair: len(pair[1]))[1]
    assert build(unit, reuse=False).image == image
