"""What vLLM's Mamba-1 layer needs on a CPU build, where it never ran before it had our kernels."""

import functools
import importlib
import importlib.util
import sys
import weakref
from typing import Any

_MIXER = "vllm.model_executor.layers.mamba.mamba_mixer"


def mend_mamba1() -> None:
    """Does nothing on other builds, or in a release without that layer."""
    platform = getattr(sys.modules.get("vllm.platforms"), "current_platform", None)
    if platform is None or not platform.is_cpu() or importlib.util.find_spec(_MIXER) is None:
        return
    mixer = getattr(importlib.import_module(_MIXER), "MambaMixer", None)
    if mixer is None:
        return
    theirs = mixer.forward_impl
    hooked: weakref.WeakSet[Any] = weakref.WeakSet()

    @functools.wraps(theirs)
    def forward_impl(self: Any, *arguments: Any, **options: Any) -> Any:
        # With AVX-512 BF16, loading shuffles bfloat16 taps for another model's kernel.
        taps = vars(self.conv1d).pop("_cpu_unpacked_conv_weight", None)
        if taps is not None:
            self.conv1d.weight.data = taps.unsqueeze(1)
        # A batch of both prompts and decode steps arrives transposed, which oneDNN refuses.
        if self not in hooked:
            self.out_proj.register_forward_pre_hook(lambda _, inputs: inputs[0].contiguous())
            hooked.add(self)
        return theirs(self, *arguments, **options)

    mixer.forward_impl = forward_impl
