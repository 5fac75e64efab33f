"""Tests sweeps on real Ray instances."""

import csv
import json
import os
import secrets
import shlex
import signal
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from support import FORKED_PYTHON, REID_DIST, REPO, Processes, read_last_step, read_result, skip_unless, wait_until

import reid_dist
from reid_dist.config.recipes import load_recipe
from reid_dist.errors import is_installed
from reid_dist.retrieval.significance import compute_standard_error
from reid_dist.storage.ownership import is_generated_file
from reid_dist.sweeping.ray_environment import RAY_MINIMAL_ENVIRONMENT

pytestmark = pytest.mark.slow

RAY_CLI = [sys.executable, REPO / "tests/ray_cli.py"]
# These use the hexadecimal format of /proc/net/tcp and tcp6.
LOOPBACK_ADDRESSES = {"0100007F", "0000000000000000FFFF00000100007F", "00000000000000000000000001000000"}
BASELINE = "model.name: baseline\nmodel.pretrained: false\n"  # a step takes under half as long as CadNet's
SEQUENTIAL_ASHA = (
    f"{BASELINE}train.epochs: 110\ntrain.drop_epochs: []\nasha_after: 48\ncpus_per_trial: {os.cpu_count()}\n"
)


@pytest.fixture
def write_space(tiny_recipe, tmp_path):
    """Return a function that writes a search space over the tiny recipe and returns the sweep's CLI arguments."""
    skip_unless(is_installed("ray"), "the ray extra")

    def write_file(text):
        (tmp_path / "space.yaml").write_text(f"recipe: {tiny_recipe}\ndata.validation: 0.34\n{text}")
        return "--config", tmp_path / "space.yaml", "--out", tmp_path / "my sweep"

    return write_file


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "my sweep"


@pytest.fixture
def ray_environment():
    with create_ray_environment() as env:
        yield env


@contextmanager
def create_ray_environment():
    """Yield the environment variables that keep a Ray instance offline and on loopback."""
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        ray_settings = {
            "USAGE_STATS_ENABLED": "0",
            "USAGE_STATS_REPORT_URL": "disabled",
            "GRAFANA_HOST": "DISABLED",
            "TMPDIR": home,
        }
        ray_settings |= {
            "ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "AUTH_MODE": "token",
            "AUTH_TOKEN": secrets.token_hex(16),
        }
        yield {"HOME": home} | RAY_MINIMAL_ENVIRONMENT | {f"RAY_{name}": value for name, value in ray_settings.items()}


def read_trial_rows(output_directory):
    with (output_directory / "trials.csv").open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def read_statuses(output_directory):
    rows = read_trial_rows(output_directory) if (output_directory / "trials.csv").exists() else []
    return [row["status"] for row in rows]


def monitor_job(job, condition):
    """Return the job's processes and their listening addresses, collected until `condition()` is true."""
    job_processes = set()
    addresses = set()

    def poll_job():
        with suppress(psutil.Error, OSError):
            job_processes.update(process_tree := [psutil.Process(job.pid), *job.children(recursive=True)])
            sockets = {
                str(fd.readlink()) for process in process_tree for fd in Path(f"/proc/{process.pid}/fd").iterdir()
            }
            for protocol in "tcp", "tcp6":  # psutil does not inspect the job's network namespace
                for row in map(str.split, Path(f"/proc/{job.pid}/net/{protocol}").read_text().splitlines()):
                    if row[3] == "0A" and f"socket:[{row[9]}]" in sockets:
                        addresses.add(row[1].split(":")[0])
        return condition()

    wait_until(poll_job, "the sweep", seconds=400, pause=0.3)
    return job_processes, addresses


def wait_for_exit(processes, timeout=90):
    def is_alive(process):
        with suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    wait_until(lambda: not any(map(is_alive, processes)), "Ray's processes to exit", seconds=timeout, pause=0.3)


def test_grid_sweep_averages_seeds_and_reports_failed_trial(
    write_space, output_directory, tiny_recipe, dataset_copy, tmp_path, processes
):
    for path in [*(dataset_copy / "query").iterdir()]:
        path.write_bytes(b"trials must never open a test image")
    (home := tmp_path / "home").mkdir()
    arguments = write_space("seeds: [0, 1]\nspace:\n  train.lr: [1e-6, 3e-3, 1e30]")
    for name in "decoded", "ray":
        (output_directory / name).mkdir(parents=True)
        (output_directory / name / "user_file.txt").write_text("user data")
    job = processes.start(*REID_DIST, "sweep", *arguments, "--data.root", dataset_copy, "--json", env={"HOME": home})
    job_processes, addresses = monitor_job(job, lambda: job.poll() is not None)
    assert job.poll() == 0, job.read_stderr()
    assert addresses
    assert addresses <= LOOPBACK_ADDRESSES
    wait_for_exit(job_processes)
    assert not list(home.glob("*ray*")) + list(home.glob(".ray"))

    assert [path.read_text() for path in output_directory.glob("*/user_file.txt")] == ["user data"] * 2
    assert not [*output_directory.glob(".*scratch"), *output_directory.glob("trials/*/*/checkpoints")]
    assert all(
        is_generated_file(path)
        for path in output_directory.rglob("*")
        if path.is_file() and path.name != "user_file.txt"
    )

    rows = read_trial_rows(output_directory)
    assert [(float(row["train.lr"]), row["status"]) for row in rows] == [
        (1e-6, "finished"),
        (3e-3, "finished"),
        (1e30, "failed"),
    ]
    assert "not finite" in rows[2]["reason"]
    for number in 0, 1:
        scores = [
            read_result(output_directory / f"trials/000{number}/seed-{seed}")["validation"]["mAP"] for seed in (0, 1)
        ]
        assert float(rows[number]["mAP"]) == pytest.approx(sum(scores) / 2)
        assert float(rows[number]["mAP_std"]) == pytest.approx(abs(scores[0] - scores[1]) / 2**0.5)
    best = max(rows[:2], key=lambda row: float(row["mAP"]))
    assert json.loads(job.read_stdout())["trial"] == int(best["trial"])
    expected = {"train.lr": best["train.lr"], "data.root": dataset_copy, "data.split_seed": 0}
    assert load_recipe(output_directory / "best.yaml") == load_recipe(tiny_recipe, expected)
    other_trial = 1 - int(best["trial"])
    groups = [
        [read_result(output_directory / f"trials/000{n}/seed-{seed}")["validation_groups"] for seed in (0, 1)]
        for n in (0, 1)
    ]
    margin = float(best["mAP"]) - float(rows[other_trial]["mAP"])
    threshold = 2 * compute_standard_error(*groups)
    assert json.loads(job.read_stdout())["within_noise"] == ([other_trial] if margin <= threshold else [])
    assert "mAP against train.lr" in (output_directory / "sweep.html").read_text()

    record = json.loads((record_path := output_directory / f"trials/000{other_trial}/trial.json").read_text())
    for factor, expected_trials in (0.9, [other_trial]), (1.1, []):  # a complete sweep only reads its records again
        scores = [seed | {"mAP": float(best["mAP"]) - factor * threshold} for seed in record["scores"]]
        record_path.write_text(json.dumps(record | {"scores": scores}))
        summary = reid_dist.sweep(arguments[1], out=output_directory, data={"root": dataset_copy})
        assert summary["within_noise"] == expected_trials

    standalone_result = reid_dist.train(
        tiny_recipe, out=tmp_path / "standalone", train={"lr": 3e-3}, data={"validation": 0.34, "test": False}
    )
    assert standalone_result["validation"] == pytest.approx(
        read_result(output_directory / "trials/0001/seed-0")["validation"], abs=1
    )


def test_killed_sweep_resumes_with_asha_history(write_space, output_directory, processes):
    """Check that ASHA stops trial 1 by comparison with trial 0, which finished before the SIGKILL."""
    command = *REID_DIST, "sweep", *write_space(SEQUENTIAL_ASHA + "space: {train.lr: [3e-3, 1e-12]}")
    job = processes.start(*command)
    job_processes, _ = monitor_job(
        job,
        lambda: (
            (
                read_statuses(output_directory)[:1] == ["finished"]
                and read_last_step(output_directory / "trials/0001/seed-0")
            )
            or job.poll() is not None
        ),
    )
    job.kill()
    wait_for_exit(job_processes, timeout=30)  # without the watchdog, Ray's agents run for 60 s or more
    assert read_statuses(output_directory) == ["finished", "running"]
    finished_at = (output_directory / "trials/0000/seed-0.log").stat().st_mtime_ns

    processes.run(*command)
    assert read_statuses(output_directory) == ["finished", "stopped"]
    assert (output_directory / "trials/0000/seed-0.log").stat().st_mtime_ns == finished_at
    assert "train.epochs: 110 -> 5" in processes.run(*command, "--train.epochs", 5, status=2).read_stderr()


def test_asha_stops_trial_and_sigint_stops_sweep(write_space, output_directory, processes):
    job = processes.start(*REID_DIST, "sweep", *write_space(SEQUENTIAL_ASHA + "space: {train.lr: [3e-3, 1e-12, 2e-3]}"))
    job_processes, _ = monitor_job(
        job, lambda: read_last_step(output_directory / "trials/0002/seed-0") or job.poll() is not None
    )
    job.send_signal(signal.SIGINT)
    assert job.wait(120) == 130, job.read_stderr()
    wait_for_exit(job_processes)
    assert read_statuses(output_directory) == ["finished", "stopped", "running"]
    assert "and saved step" in (output_directory / "trials/0002/seed-0.log").read_text()
    assert read_last_step(output_directory / "trials/0001/seed-0") < read_last_step(
        output_directory / "trials/0000/seed-0"
    )


def test_trial_runs_on_two_ranks(write_space, output_directory, processes):
    text = "engine: deepspeed\nranks_per_trial: 2\nsearch: random\ntrials: 1\nspace: {model.width: {low: 8, high: 64}}"
    job = processes.start(*REID_DIST, "sweep", *write_space(text))
    _, addresses = monitor_job(job, lambda: job.poll() is not None)
    assert job.poll() == 0, job.read_stderr()
    assert addresses <= LOOPBACK_ADDRESSES
    assert read_result(output_directory / "trials/0000/seed-0")["hardware"]["ranks"] == 2


def test_program_sweeps_twice_between_separate_ray_instances(write_space, tmp_path, processes, ray_environment):
    _, file, *_ = write_space("space: {model.classifiers: [1]}")
    processes.run(*FORKED_PYTHON, REPO / "tests/sweeping_program.py", file, env=ray_environment)
    assert read_statuses(tmp_path / "first") == read_statuses(tmp_path / "second") == ["finished"]


def test_slurm_sweep_resumes_after_requeue(write_space, output_directory, tmp_path, slurm, ray_environment):
    python = tmp_path / "python"
    redirect = f'[ "$2" = ray.scripts.scripts ] && shift 2 && exec {shlex.join(map(str, RAY_CLI))} "$@"'
    python.write_text(f'#!/bin/sh\n{redirect}\nexec {shlex.quote(sys.executable)} "$@"\n')
    python.chmod(0o755)
    slurm.env |= ray_environment | {"PYTHON": str(python), "RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S": "0"}
    log_path = tmp_path / "log.txt"
    arguments = write_space("space:\n  train.epochs: [70, 3]")
    job = slurm(
        "sbatch",
        "--parsable",
        "--nodes=2",
        "--cpus-per-task=1",
        f"--output={log_path}",
        REPO / "tune/sweep.sbatch",
        *arguments,
    )
    wait_until(lambda: read_last_step(output_directory / "trials/0000/seed-0") >= 3, "a trial", seconds=300)
    homes = {
        argument: process.environ()["HOME"]
        for process in psutil.process_iter(["cmdline"])
        for argument in ("--include-dashboard=false", f"--out={output_directory}/trials/0000/seed-0")
        if argument in (process.info["cmdline"] or [])
        and process.environ().get("SLURM_CONF") == slurm.env["SLURM_CONF"]
    }
    # ray_bootstrap_config.yaml prevents the head from querying cloud metadata services.
    assert Path(head_home := homes.pop("--include-dashboard=false"), "ray_bootstrap_config.yaml").exists()
    assert [head_home != ray_environment["HOME"], *homes.values()] == [True, ray_environment["HOME"]]
    slurm("scancel", "--batch", "--signal=USR1", job)  # simulates --signal=B:USR1@180 before the time limit
    slurm.wait_for_field(job, "Restarts", "1")
    slurm.start_requeued_job(job)
    slurm.wait_for_field(job, "JobState", "COMPLETED", "FAILED")
    assert slurm.get_job_field(job, "JobState") == "COMPLETED", log_path.read_text()
    assert read_statuses(output_directory) == ["finished", "finished"]
    assert log_path.read_text().count("Ray has 2 nodes") == 2
    assert read_result(output_directory / "trials/0000/seed-0")["resumed_from_step"] >= 3


def test_trials_request_available_or_autoscaled_gpus(processes, ray_environment):
    skip_unless(is_installed("ray"), "the ray extra")
    job = processes.run(sys.executable, REPO / "tests/ray_resources.py", env=ray_environment)
    assert json.loads(job.read_stdout().splitlines()[-1]) == {
        "one core for four GPUs": {"cpu": 0.25, "gpu": 1},
        "no GPU": {"cpu": 1, "gpu": 0},
        "autoscaled GPU": {"cpu": 1, "gpu": 1},
    }
    assert job.read_stderr().count("has no GPU, so trials use CPUs") == 1


@pytest.fixture(scope="module")
def ray_cluster(tmp_path_factory, loopback_only):
    """Start a head with 0 CPUs and a second node with 2. Keep its tests last: an idle cluster uses CPU time."""
    skip_unless(is_installed("ray"), "the ray extra")
    command = *RAY_CLI, "start", "--block", "--node-ip-address=127.0.0.1", "--object-store-memory=100000000"
    with create_ray_environment() as env, Processes(tmp_path_factory.mktemp("ray"), loopback_only) as processes:
        env |= {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}", "PYTHONUNBUFFERED": 1}
        env["RAY_worker_niceness"] = "0"  # otherwise concurrent tests would starve its workers
        head = processes.start(*command, "--head", "--port=6399", "--dashboard-port=8299", "--num-cpus=0", env=env)
        wait_until(lambda: "Ray runtime started" in head.read_stdout() + head.read_stderr(), "the head")
        node = processes.start(
            *command, "--address=127.0.0.1:6399", "--num-cpus=2", "--dashboard-agent-listen-port=0", env=env
        )
        wait_until(
            lambda: "Ray runtime started" in node.read_stdout() + node.read_stderr(),
            "the second node",
            seconds=60,
        )
        yield SimpleNamespace(env=env, client_env=env | {"RAY_ADDRESS": "127.0.0.1:6399"}, second_node=node)


def test_submitted_ray_job_runs_trials_on_second_node(write_space, output_directory, processes, ray_cluster):
    arguments = write_space("space:\n  model.classifiers: [1, 2]")
    processes.run(REPO / "tune/submit.sh", "http://127.0.0.1:8299", *arguments, env=ray_cluster.env)
    assert read_statuses(output_directory) == ["finished", "finished"]  # on the second node, since the head has 0 CPUs


def test_trial_interrupted_by_signal_resumes(write_space, output_directory, processes, ray_cluster):
    command = *REID_DIST, "sweep", *write_space(BASELINE + "train.epochs: 50\nspace: {model.classifiers: [1]}")
    job = processes.start(*command, env=ray_cluster.client_env)
    job.wait_for_step(output_directory / "trials/0000/seed-0", 2)
    next(
        child for child in ray_cluster.second_node.children(recursive=True) if "--seed=0" in child.cmdline()
    ).terminate()
    assert job.wait(120) == 130
    assert read_statuses(output_directory) == ["waiting"]
    processes.run(*command, env=ray_cluster.client_env)
    assert read_result(output_directory / "trials/0000/seed-0")["resumed_from_step"] >= 2


def test_sweep_fails_if_every_trial_fails(write_space, processes, ray_cluster):
    job = processes.run(
        *REID_DIST, "sweep", *write_space("space:\n  model.reduction: [4096]"), status=1, env=ray_cluster.client_env
    )
    assert "No trial finished:\n  trial 0: model.reduction (4096) is larger than" in job.read_stderr()


def test_named_rows_produce_test_set_table(
    tiny_recipe, output_directory, tmp_path, finished_run, processes, ray_cluster
):
    skip_unless(is_installed("ray"), "the ray extra")
    text = f"recipe: {tiny_recipe}\nseeds: [0, 1]\nrows:\n  Baseline:\n  100% w/o a|b_c: {{model.branches: residual}}"
    (tmp_path / "rows.yaml").write_text(text)
    command = "sweep", "--config", tmp_path / "rows.yaml", "--out", output_directory, "--data.test", "true"
    job = processes.run(*REID_DIST, *command, env=ray_cluster.client_env)
    results = [[read_result(output_directory / f"trials/000{row}/seed-{seed}") for seed in (0, 1)] for row in (0, 1)]
    assert results[0][0]["mAP"] == pytest.approx(read_result(finished_run)["mAP"], abs=1)
    cells = [
        [f"{(a[key] + b[key]) / 2:.1f} ± {abs(a[key] - b[key]) / 2**0.5:.1f}" for key in ("mAP", "rank1")]
        for a, b in results
    ]
    for text in job.read_stdout(), (output_directory / "table.md").read_text():
        assert "| Baseline | {} | {} |\n| 100% w/o a\\|b\\_c | {} | {} |".format(*cells[0], *cells[1]) in text
        assert "on the test set" in text
    latex = r"100\% w/o a\textbar{}b\_c & " + " & ".join(cells[1]).replace("±", r"$\pm$") + r" \\"
    assert latex in (output_directory / "table.tex").read_text()
    assert "Best" not in job.read_stdout()
    assert not (output_directory / "best.yaml").exists()
