"""Tests SyncBN, the feature gather and a parameterized loss on two ranks. `make test` repeats it on torch 2.11."""

import json

import pytest
from support import REPO, build_torchrun_command


@pytest.mark.slow
def test_eager_and_compiled_two_rank_gradients_match_single_process(processes):
    output = processes.run(*build_torchrun_command(2), REPO / "tests/gradient_worker.py").read_stdout()
    errors = json.loads(output.splitlines()[-1])
    assert errors["eager"] < 1e-4
    assert errors["compiled"] < 1e-4
