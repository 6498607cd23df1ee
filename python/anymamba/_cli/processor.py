"""Choosing the CPU or GPU that a command computes on."""

import contextlib
import dataclasses
from collections.abc import Iterator

import torch

from anymamba import _core
from anymamba._cli import system


@dataclasses.dataclass(frozen=True)
class Processor:
    backend: str
    ordinal: int
    device: torch.device
    """Where tensors live: on the CPU if they are staged to a GPU that torch does not drive."""
    name: str
    runtime: str | None = None
    target: str | None = None

    @property
    def is_staged(self) -> bool:
        return self.backend != "cpu" and self.device.type == "cpu"

    def __str__(self) -> str:
        staged = ", tensors staged from the host" if self.is_staged else ""
        return f"{self.backend}: {self.name}{staged}"

    def synchronize(self) -> None:
        if self.device.type != "cpu":
            torch.cuda.synchronize(self.device)

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Sends calls on ``device``'s tensors here, whatever ANYMAMBA_HOST_BACKEND says."""
        earlier = _core.host_backend()
        _core.set_host_backend(self.backend if self.is_staged else "cpu")
        _core.set_host_device(self.ordinal)
        try:
            yield
        finally:
            _core.set_host_backend(earlier)
            _core.set_host_device(0)


def _torch_backend() -> str:
    if not torch.cuda.is_available():
        return "cpu"
    return "hip" if torch.version.hip else "cuda"


def _any_gpu_backend() -> str:
    for backend in system.GPU_BACKENDS:
        if any(device["target"] for device in system.gpu_runtime(backend)["devices"]):
            return backend
    return "cpu"


def choose(backend: str | None, ordinal: int, *, stage_unasked: bool = False) -> Processor:
    """Raises RuntimeError if ``backend`` is absent.

    The default is what ANYMAMBA_HOST_BACKEND names, then torch's GPU, then, with
    ``stage_unasked``, a GPU that only we can drive, then the CPU.
    """
    staged = _core.host_backend()
    if backend is None:
        backend = _torch_backend() if staged == "cpu" else staged
        if backend == "cpu" and stage_unasked:
            backend = _any_gpu_backend()
    if backend == "cpu":
        name = f"{system.cpu()}, threads: {torch.get_num_threads()}"
        return Processor("cpu", 0, torch.device("cpu"), name)

    runtime = system.gpu_runtime(backend)
    if runtime["error"]:
        raise RuntimeError(f"the {backend} back end is absent: {runtime['error']}")
    if not 0 <= ordinal < len(runtime["devices"]):
        raise RuntimeError(f"there is no GPU {ordinal}: {backend} lists {len(runtime['devices'])}")
    card = runtime["devices"][ordinal]
    if card["error"]:
        raise RuntimeError(card["error"])
    is_torchs = backend != staged and backend == _torch_backend()
    return Processor(
        backend,
        ordinal,
        torch.device("cuda", ordinal) if is_torchs else torch.device("cpu"),
        name=f"{card['name']} ({card['architecture']})",
        runtime=f"{backend.upper()} {runtime['version']} at {runtime['path']}",
        target=card["target"],
    )
