"""Mamba kernels for AMD, NVIDIA and CPU, precompiled in one wheel."""

from anymamba._activate import activate as activate
from anymamba._core import __version__ as __version__
