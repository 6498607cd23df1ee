"""Threads, forked workers, streams, graphs, failures and long runs."""

import contextlib
import ctypes
import gc
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import anymamba
from tests.support.calls import CALLS, DECODING, TRAINING, tensors_of
from tests.support.scan import scan_inputs
from tests.support.ssd import ssd_inputs
from tests.support.tensors import poison_new_tensors, with_gradients

pytestmark = pytest.mark.large
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs fork and glibc")


def assert_equal(actual, expected):
    assert len(actual) == len(expected)
    assert all(map(torch.equal, actual, expected))


@contextlib.contextmanager
def on_threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@pytest.fixture
def two_threads():
    with on_threads(2):
        yield


def shared_between_threads(device):
    """A scan that is large enough to be cut into tasks."""
    return scan_inputs(device, dim=256, seqlen=300)


@pytest.mark.usefixtures("two_threads")
def test_eight_threads_at_once(device):
    work = [(call, call.arguments(device)) for call in CALLS.values()]
    work += [(CALLS["scan"], with_gradients(shared_between_threads(device)))] * 8
    wanted = [call.outcome(arguments) for call, arguments in work]
    with ThreadPoolExecutor(8) as pool:
        outcomes = pool.map(lambda job: job[0].outcome(job[1]), work * 3)
        for outcome, expected in zip(outcomes, wanted * 3, strict=True):
            assert_equal(outcome, expected)


def assert_same_on_threads(call, arguments, counts):
    with on_threads(1):
        wanted = call.outcome(arguments)
    for count in counts:
        with on_threads(count):
            assert_equal(call.outcome(arguments), wanted)


@pytest.mark.parametrize("name", ["conv", "scan", "ssd", "layer-norm", "gated-rms-norm"])
def test_results_do_not_depend_on_the_number_of_threads(name):
    call = TRAINING[name]
    assert_same_on_threads(call, call.arguments("cpu", 8, 3000), [3])


@pytest.mark.parametrize(("batch", "ngroups"), [(1, 1), (2, 2)])
def test_threads_that_share_a_group_of_heads_add_up_in_order(batch, ngroups):
    arguments = ssd_inputs("cpu", batch=batch, seqlen=2000, nheads=34, ngroups=ngroups)
    runs = torch.tensor([-1, 0, 1, -1, 2, -1]).repeat_interleave(
        torch.tensor([40, 700, 5, 100, 1100, 55])
    )
    arguments = with_gradients(arguments) | {"seq_idx": runs.expand(batch, -1)}
    assert_same_on_threads(TRAINING["ssd"], arguments, [2, 5, 16] * 3)


@on_linux
@pytest.mark.usefixtures("two_threads")
def test_a_forked_data_loader_worker():
    arguments = shared_between_threads("cpu")
    wanted = anymamba.selective_scan_fn(**arguments)

    def scan(_):
        torch.set_num_threads(2)
        # torch's own threads do not survive a fork, so it must fill and copy nothing here.
        with poison_new_tensors(False):
            results = anymamba.selective_scan_fn(**arguments)
        torch.set_num_threads(1)
        return results

    options = {"num_workers": 2, "multiprocessing_context": "fork", "timeout": 30}
    batches = list(torch.utils.data.DataLoader(range(4), collate_fn=scan, **options))
    assert len(batches) == 4
    for batch in batches:
        assert_equal(batch, wanted)


@pytest.mark.gpu
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_a_side_stream(device, call):
    """The input is right only after a delay on that stream, which no other would wait for."""
    arguments = call.arguments(device)
    wanted, first = call.outcome(arguments), next(iter(arguments.values())).detach()
    values = first.clone()
    first.fill_(torch.nan)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(20_000_000)
        first.copy_(values)
        assert_equal(call.outcome(arguments), wanted)


@pytest.mark.gpu
@pytest.mark.parametrize("call", DECODING.values(), ids=DECODING)
def test_replay_from_a_graph(device, call):
    captured, graph = call.arguments(device), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = tensors_of(call.function(**captured))
    for _ in range(2):
        arguments = call.arguments(device)
        for name, value in arguments.items():
            if torch.is_tensor(value):
                captured[name].untyped_storage().copy_(value.untyped_storage())
        graph.replay()
        assert_equal([*results, *(captured[n] for n in call.updated)], call.outcome(arguments))


def test_a_good_call_follows_running_out_of_memory(device):
    call = CALLS["scan"]
    arguments = call.arguments(device)
    wanted = call.outcome(arguments)
    endless = {
        name: arguments[name][..., :1].expand(-1, -1, 2**44)
        for name in ("u", "delta", "B", "C", "z")
    }
    with pytest.raises((MemoryError, RuntimeError), match=r"allocate|memory"):
        call.function(**arguments | endless)
    assert_equal(call.outcome(arguments), wanted)


class HeapUse(ctypes.Structure):
    """glibc's ``mallinfo2``, which covers Rust's allocations and torch's."""

    _fields_ = (
        ("before", ctypes.c_size_t * 4),
        ("mapped", ctypes.c_size_t),
        ("between", ctypes.c_size_t * 2),
        ("allocated", ctypes.c_size_t),
        ("after", ctypes.c_size_t * 2),
    )


def heap_bytes():
    measure = getattr(ctypes.CDLL(None), "mallinfo2", None) or pytest.skip("needs glibc 2.33")
    measure.restype = HeapUse
    use = measure()
    return use.mapped + use.allocated


@on_linux
def test_many_calls_leak_nothing(device, request):
    calls = 100_000 if request.config.getoption("thorough") else 10_000
    work = [(call, with_gradients(call.arguments(device, 1, 4), False)) for call in CALLS.values()]
    trained = [(call, call.arguments(device, 1, 4)) for call in TRAINING.values()]
    tensors = [value for _, named in work for value in named.values() if torch.is_tensor(value)]

    def run(rounds):
        for number in range(rounds):
            for call, arguments in work:
                call.function(**arguments)
            call, arguments = trained[number % len(trained)]
            call.outcome(arguments)
            with pytest.raises(TypeError):
                call.function(**arguments | {next(iter(arguments)): None})
        gc.collect()
        (getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache)()
        held = torch.cuda.memory_allocated() if device.type == "cuda" else 0
        references = sum(map(sys.getrefcount, tensors))
        return heap_bytes(), sys.getallocatedblocks(), held, references

    with poison_new_tensors(False):
        before, after = run(100), run(calls // len(work))
    # The smallest allocation is 32 bytes.
    assert after[0] - before[0] < 8 * calls
    assert after[1] - before[1] < calls / 50
    assert after[2:] == before[2:]
