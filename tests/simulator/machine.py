"""Puts simulated GPUs into this process, where the extension finds them as it would real ones."""

import contextlib
import ctypes
import functools
import os
import sys
import tempfile
from pathlib import Path

import anymamba
from anymamba import _core
from tools.kernels import packs
from tools.kernels.sources import BuildError, targets, units

from . import hardware
from .host_build import KernelCompiler, runtime_libraries

INSTALLED_PACKS = Path(anymamba.__file__).parent / "_kernels"

# So few that small cases also reach the plans meant for a full GPU.
COMPUTE_UNITS = 4

_Resolver = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p, ctypes.c_char_p)


@functools.cache
def core():
    """The workgroup model alone, which the extension cannot see."""
    library = ctypes.CDLL(str(runtime_libraries()[0]), mode=ctypes.RTLD_GLOBAL)
    library.am_sim_allocate.restype = ctypes.c_void_p
    library.am_sim_run_grid.restype = ctypes.c_char_p
    library.am_sim_run_grid.argtypes = [ctypes.c_void_p, ctypes.c_char_p, *[ctypes.c_int] * 3]
    return library


def kernel_address(library, name):
    core()
    return ctypes.addressof(ctypes.c_char.in_dll(ctypes.CDLL(str(library)), name))


@functools.cache
def units_of(card):
    return units(targets()[hardware.shipped_target(card)])


class Machine:
    """The simulated GPUs. A process has one machine, made before the extension first wants a GPU.

    Each of `cards` is a device of its vendor, in order, and the first AMD card is also the last.
    """

    def __init__(self, cards, compiler=None):
        unknown = [card for card in cards if card not in hardware.CARDS]
        if unknown:
            raise ValueError(f"cannot simulate {unknown[0]}; choose from {hardware.CARDS}")
        self.compiler = compiler or KernelCompiler()
        self.reached = set()
        """The card and name of every kernel that was launched."""
        self.extra_units = {}
        """By card, units that a test has made for itself."""
        self._kernels = {}
        self._resolver = _Resolver(self._resolve)
        core().am_sim_set_resolver(self._resolver)

        amd = [card for card in cards if card in hardware.AMD_PROCESSORS]
        nvidia = [card for card in cards if card not in amd]
        self.devices = {"hip": amd + amd[:1], "cuda": nvidia}
        for card in self.devices["hip"] + nvidia:
            _add_device(card)
        _, hip, cuda = runtime_libraries()
        self.hip = ctypes.CDLL(str(hip)) if amd else None
        self.cuda = ctypes.CDLL(str(cuda)) if nvidia else None

        self._placeholders = tempfile.TemporaryDirectory(prefix="anymamba-placeholders-")
        _write_placeholders(Path(self._placeholders.name), cards)
        os.environ["ANYMAMBA_KERNEL_DIR"] = self._placeholders.name

    @contextlib.contextmanager
    def computing_on(self, card):
        """Stages host tensors to `card` meanwhile."""
        backend = "hip" if card in self.devices["hip"] else "cuda"
        earlier = _core.host_backend()
        _core.set_host_backend(backend)
        _core.set_host_device(self.devices[backend].index(card))
        try:
            yield
        finally:
            _core.set_host_device(0)
            _core.set_host_backend(earlier)

    def _resolve(self, card, name):
        key = card.decode(), name.decode()
        if key not in self._kernels:
            try:
                self._kernels[key] = self._load(*key)
            except (BuildError, OSError) as error:
                print(error, file=sys.stderr)
                self._kernels[key] = None
        self.reached.add(key)
        return self._kernels[key]

    def _load(self, card, name):
        """Compiles one instance at a time, so that a run pays only for those it launches."""
        known = [*units_of(card), *self.extra_units.get(card, [])]
        unit = next((unit for unit in known if name in unit.max_threads), None)
        if unit is None:
            raise BuildError(f"a plan asked for {name}, which is not built for {card}")
        source = unit.only(f"^{name}$").source
        matrix = unit.target.matrix.replace("wgmma", "mma")
        library = self.compiler.compile(source, hardware.wave_width(card), matrix)
        return kernel_address(library, name)


def _add_device(card):
    if card in hardware.AMD_PROCESSORS:
        processor, shared = hardware.AMD_PROCESSORS[card], (hardware.AMD_LDS, hardware.AMD_LDS)
    else:
        processor = int(card.removeprefix("sm_"))
        shared = hardware.NVIDIA_DEFAULT_SHARED, hardware.NVIDIA_SHARED[card]
    wave = hardware.wave_width(card)
    core().am_sim_add_device(card.encode(), processor, wave, COMPUTE_UNITS, *shared)


def _write_placeholders(folder, cards):
    """Stands in for each object whose pack is stale, so that an edit needs no GPU compiler.

    A current pack is left to be opened, and its real symbols resolved.
    """
    wanted = {hardware.shipped_target(card) for card in cards}
    for pack in packs.expected_packs():
        members = [unit for unit in pack.units if unit.target.name in wanted]
        if not members or pack.is_current(INSTALLED_PACKS):
            continue
        for unit in members:
            path = folder / unit.object_path
            path.parent.mkdir(exist_ok=True)
            path.write_text("placeholder\n")
