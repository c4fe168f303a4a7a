"""PyTorch's OpInfo database against eager: all of it on C++, the promised operators on Triton."""

import argparse
import collections
import gc
import multiprocessing
import multiprocessing.connection
import os
import signal
import sys

os.environ.setdefault("OMP_WAIT_POLICY", "passive")

import torch

from tests import opinfo
from tests.harness import leave_if_the_gpu_is_lost
from tests.operators import PROMISED

SECONDS_FOR_A_JOB = 600
JOBS_FOR_A_WORKER = 300


def work(pipe):
    gc.freeze()  # Dynamo collects garbage at each reset
    while True:
        job = pipe.recv()
        signal.alarm(SECONDS_FOR_A_JOB)
        outcome = opinfo.check(job)
        leave_if_the_gpu_is_lost()
        pipe.send(outcome)
        signal.alarm(0)


def outcomes(jobs, count):
    """Workers are processes, so that a crash is a verdict like any other."""
    waiting, running, idle = collections.deque(jobs), {}, []
    while waiting or running:
        while waiting and len(running) < count:
            if not idle:
                ours, theirs = multiprocessing.Pipe()
                process = multiprocessing.get_context("spawn").Process(
                    target=work, args=[theirs], daemon=True
                )
                process.start()
                theirs.close()
                idle.append((ours, process, JOBS_FOR_A_WORKER))
            pipe, process, left = idle.pop()
            running[pipe] = waiting.popleft(), process, left - 1
            pipe.send(running[pipe][0])
        for pipe in multiprocessing.connection.wait(running):
            job, process, left = running.pop(pipe)
            try:
                yield job, *pipe.recv()
            except EOFError:
                process.join()
                yield job, opinfo.WRONG, f"it ended with status {process.exitcode}"
            if left and process.is_alive():
                idle.append((pipe, process, left))
            else:
                process.kill()
    for _, process, _ in idle:
        process.kill()


def main():
    listed = lambda text: text.split(",")
    parser = argparse.ArgumentParser("python -m tests.sweep", description=__doc__)
    parser.add_argument("names", nargs="*", help="whole operator names (default: all)")
    parser.add_argument("--targets", type=listed, default="cpp,triton", help="or cuda")
    parser.add_argument("--dtypes", type=listed, help="such as float32,int8 (default: all)")
    parser.add_argument("--variations", type=listed, help=f"of: {','.join(opinfo.VARIATIONS)}")
    parser.add_argument("--promised", action="store_true", help="only those in tests/operators.py")
    parser.add_argument("--samples", type=int, default=8, help="for each operator and dtype")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--verbose", action="store_true", help="list all that was not generated")
    options = parser.parse_args()
    names = options.names or (PROMISED if options.promised else None)
    jobs = [
        job
        for target in options.targets
        for entry, info in enumerate(opinfo.OPERATORS)
        for job in opinfo.jobs_for(entry, target, samples=options.samples, seed=options.seed)
        if info.name in (names or [info.name])
        and (not options.dtypes or str(job.dtype).removeprefix("torch.") in options.dtypes)
        and (not options.variations or job.variation in options.variations)
    ]

    counts, promised = collections.Counter(), collections.Counter()
    for job, verdict, detail in outcomes(jobs, options.jobs):
        counts[verdict] += 1
        if job.info.name in PROMISED and (job.dtype, job.variation) == (torch.float32, "plain"):
            promised[verdict] += 1
        if verdict == opinfo.WRONG or (options.verbose and verdict != opinfo.GENERATED):
            print(f"{verdict}: {job}: {detail}", flush=True)
    print("all:", dict(counts))
    if promised:
        share = promised[opinfo.GENERATED] / promised.total()
        print(f"promised, in float32: {dict(promised)}; {share:.1%} with no ATen arithmetic")
    return 1 if counts[opinfo.WRONG] else 0


if __name__ == "__main__":
    sys.exit(main())
