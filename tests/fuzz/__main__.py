"""Runs the property tests on a range of seeds, and lists the ones that fail."""

import argparse
import collections
import functools
import multiprocessing
import sys
import time
import traceback
import warnings
from concurrent.futures import ProcessPoolExecutor

import torch

from tests.fuzz.properties import KINDS, check
from tests.support.tensors import poison_new_tensors


def _outcome(device, seed):
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", message=".*[Dd]eterministic")
    try:
        with poison_new_tensors(True):
            return check(seed, torch.device(device))
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        kind = KINDS[seed % len(KINDS)].__name__
        print(f"seed {seed}, {kind}: {error!r:.200} in {place.name}", flush=True)
        return "FAILED"


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("cases", type=int)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--jobs", type=int, default=1, help="how many processes")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    seeds, start = range(options.first, options.first + options.cases), time.monotonic()
    run = functools.partial(_outcome, options.device)
    if options.jobs == 1:
        counts = collections.Counter(map(run, seeds))
    else:
        with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("fork")) as pool:
            counts = collections.Counter(pool.map(run, seeds, chunksize=25))
    print(f"{options.cases} cases in {time.monotonic() - start:.0f} s: {dict(counts)}")
    return 1 if counts["FAILED"] else 0


if __name__ == "__main__":
    sys.exit(main())
