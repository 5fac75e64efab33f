"""Tests that exceptions can cross process boundaries, as in a multiprocessing pool."""

import pickle
import signal

import pytest

from reid_dist import errors
from reid_dist.storage.tensor_file import CorruptFileError

EXCEPTION_TYPES = [value for value in vars(errors).values() if isinstance(value, type) and issubclass(value, Exception)]


@pytest.mark.parametrize("exception_type", [*EXCEPTION_TYPES, CorruptFileError])
def test_exception_round_trips_through_pickle(exception_type):
    error = exception_type("message", *[signal.SIGTERM] * (exception_type is errors.Interrupted))
    error.add_note("note")
    restored = pickle.loads(pickle.dumps(error))
    assert (type(restored), str(restored), vars(restored)) == (exception_type, "message", vars(error))
