"""The builder notices what must not ship, and what makes a pack stale."""

import dataclasses

import pytest

from tools.kernels import packs
from tools.kernels.build import build, unit_hash
from tools.kernels.sources import BuildError, Unit, targets


def unit_with(body, target="gfx906"):
    source = f"""#include "primitives.h"
namespace am {{
struct Params {{ float* data; }};
AM_DEVICE void body(const Params& p, u32 block) {{ {body} }}
AM_KERNEL(sample, Params, 64, 1, body)
}}
"""
    return Unit("sample", targets()[target], source, {"sample": 64})


SOUND = unit_with("p.data[block] = 1;")


@pytest.mark.parametrize(
    ("body", "fault"),
    [
        ("volatile float local[300]; local[block] = 1; *p.data = local[7];", "scratch"),
        ("__atomic_fetch_add(p.data, 1.0f, __ATOMIC_RELAXED);", "compare-and-swap"),
        ("shared_memory<float>()[thread_index()] = 1; __builtin_amdgcn_s_barrier();", "barrier"),
    ],
)
def test_slow_or_racy_amd_code_is_refused(body, fault):
    (reported,) = build(unit_with(body, "gfx1030")).faults()
    assert fault in reported


@pytest.mark.parametrize("target", ["gfx906", "sm_90"])
def test_a_compiler_error_names_the_object(target):
    with pytest.raises(BuildError, match=rf"(?s){target}/sample.*no_such_name"):
        build(unit_with("no_such_name();", target))


def test_the_hash_follows_code_and_target_but_not_comments():
    def hash_with(old, new):
        return unit_hash(dataclasses.replace(SOUND, source=SOUND.source.replace(old, new)))

    assert hash_with("struct", "// A comment.\n\n  struct") == unit_hash(SOUND)
    assert hash_with("= 1;", "= 2;") != unit_hash(SOUND)
    assert hash_with("struct", 'auto s = "//a"; struct') != hash_with(
        "struct", 'auto s = "//b"; struct'
    )
    assert unit_hash(dataclasses.replace(SOUND, target=targets()["gfx900"])) != unit_hash(SOUND)


def test_a_pack_goes_stale_when_an_included_header_changes(tmp_path, monkeypatch):
    built = build(SOUND)
    assert built.faults() == []
    header = tmp_path / "primitives.h"
    monkeypatch.setattr("tools.kernels.sources.include_path", lambda vendor: [tmp_path])
    pack = packs.Pack("sample.gcn.tar.xz", [SOUND])

    header.write_text("int before;")
    assert not pack.is_current(tmp_path)
    pack.write(tmp_path, [built])
    assert pack.is_current(tmp_path)
    header.write_text("int after;")
    assert not pack.is_current(tmp_path)
