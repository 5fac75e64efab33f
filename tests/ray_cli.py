"""Runs Ray's CLI, patched to add a second node while every Ray process stays on loopback.

RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0 keeps Ray from detecting and listening on the machine's address, but it also makes
`ray start --address` fail. This script overrides the flag for the CLI module only.
"""

from types import SimpleNamespace

from ray.scripts import scripts

scripts.ray_constants = SimpleNamespace(**vars(scripts.ray_constants) | {"ENABLE_RAY_CLUSTER": True})
scripts.main()
