"""Starts or connects to Ray with environment variables that restrict its network traffic to its own nodes.

Ray reads these variables on import, so it must be imported only after they are set.
"""

import logging
import secrets
import site
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from reid_dist.distributed.launcher import patch_environment
from reid_dist.errors import UserError
from reid_dist.sweeping.watchdog import start_ray_watchdog

USER_HOME_VARIABLE = "REID_DIST_HOME"
RAY_OFFLINE_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",
    "RAY_GRAFANA_HOST": "DISABLED",
    "RAY_AIR_NEW_OUTPUT": "0",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",  # some trial results contain no score
    "TUNE_MAX_PENDING_TRIALS_PG": "1",  # propose each trial as late as possible, to use the most results
}
# By default Ray starts an idle worker for each CPU, and collects metrics for a dashboard that a local instance lacks.
RAY_MINIMAL_ENVIRONMENT = {
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_enable_metrics_collection": "0",
}


@contextmanager
def create_private_home() -> Iterator[dict[str, str]]:
    """Create a temporary HOME for a Ray head node and yield its environment variables. Trials restore the user's HOME.

    Unless HOME contains ray_bootstrap_config.yaml, the head queries cloud metadata services, even with usage stats off.
    """
    # Ray may create Unix sockets here, and a socket path is limited to about 100 characters.
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp", ignore_cleanup_errors=True) as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        yield {"HOME": home, USER_HOME_VARIABLE: str(Path.home()), "PYTHONUSERBASE": site.getuserbase()}


@contextmanager
def connect_ray(address: str | None) -> Iterator[None]:
    """Connect to Ray at `address`, or start a private local instance. Import Ray only inside this context."""
    with ExitStack() as stack:
        stack.enter_context(patch_environment(RAY_OFFLINE_ENVIRONMENT))
        import ray

        if ray.is_initialized():
            raise UserError("Ray is already initialized in this process. Call ray.shutdown() before the sweep.")
        stack.callback(_reload_authentication)  # runs after the RAY_AUTH_* variables are restored
        options = {}
        if not address:
            variables = stack.enter_context(create_private_home())
            variables |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
            variables["RAY_worker_niceness"] = "0"  # by default, trials have a lower priority than other processes
            stack.enter_context(patch_environment(variables | RAY_MINIMAL_ENVIRONMENT))
            stack.enter_context(_restrict_to_loopback())
            stack.enter_context(start_ray_watchdog(variables["HOME"]))
            options = {"include_dashboard": False, "_temp_dir": variables["HOME"], "object_store_memory": 100 << 20}
        _reload_authentication()
        try:
            ray.init(address or "local", logging_level=logging.ERROR, log_to_driver=False, **options)
        except (ConnectionError, ValueError) as error:
            raise UserError(f"Cannot {f'connect to Ray at {address}' if address else 'start Ray'}: {error}") from error
        stack.callback(ray.shutdown)
        yield


def _reload_authentication() -> None:
    """Reset Ray's per-process cache of the authentication mode and token, since each local instance has a new token."""
    from ray._raylet import AuthenticationTokenLoader, Config  # type: ignore[attr-defined]

    Config.initialize("")
    AuthenticationTokenLoader.instance().reset_cache()


@contextmanager
def _restrict_to_loopback() -> Iterator[None]:
    """Bind Ray to loopback. Subprocesses read the variable; this process read it on import, so patch the constant."""
    from ray._private import ray_constants

    previous = ray_constants.ENABLE_RAY_CLUSTER
    ray_constants.ENABLE_RAY_CLUSTER = False
    try:
        with patch_environment({"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}):
            yield
    finally:
        ray_constants.ENABLE_RAY_CLUSTER = previous
