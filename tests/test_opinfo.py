"""A seeded slice of the sweep: each OpInfo entry once on each target. `make sweep` runs it all."""

import random

import pytest

from tests import opinfo

SEED = 0
SHARDS = 16


@pytest.mark.parametrize("shard", range(SHARDS))
def test_each_operator_in_some_dtype_and_variation(target, shard, request):
    wrong, verdicts = [], set()
    samples = 1 if request.config.getoption("quick") else 2
    for entry in range(shard, len(opinfo.OPERATORS), SHARDS):
        if jobs := list(opinfo.jobs_for(entry, target.name, samples=samples, seed=SEED)):
            job = random.Random(f"{SEED} {jobs[0]}").choice(jobs)
            verdict, detail = opinfo.check(job)
            verdicts.add(verdict)
            wrong += [f"{job}: {detail}"] * (verdict == opinfo.WRONG)
    assert wrong == []
    assert opinfo.GENERATED in verdicts
