"""Starts a two-node SLURM cluster on loopback, from Debian's packages."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

from support import ONE_THREAD, REPO, Processes, build_python_path, skip_unless, wait_until

CONFIGURATION = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket={home}/munge.sock
StateSaveLocation={home}/state
SlurmdSpoolDir={home}/%n
SlurmctldPidFile={home}/ctld.pid
SlurmdPidFile={home}/%n.pid
ProctrackType=proctrack/linuxproc
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
ReturnToService=2
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName=n[1-2] NodeHostname=localhost NodeAddr=127.0.0.1 Port=[17001-17002] CPUs=2
PartitionName=normal Nodes=ALL Default=YES PriorityTier=1 GraceTime=60
PartitionName=urgent Nodes=ALL PriorityTier=2
"""


class SlurmCluster:
    def __init__(self, home, prefix):
        self.prefix = prefix
        self.env = ONE_THREAD | {"SLURM_CONF": f"{home}/slurm.conf"}
        self.env |= {"PYTHON": sys.executable, "PYTHONPATH": build_python_path(REPO)}

    def __call__(self, *command, check=True):
        result = subprocess.run(
            [*self.prefix, *map(str, command)], env=os.environ | self.env, capture_output=True, text=True
        )
        assert result.returncode == 0 or not check, result.stderr
        return result.stdout.strip()

    def get_job_field(self, job, name):
        return re.search(rf"\b{name}=(\S+)", self("scontrol", "show", "job", job))[1]

    def wait_for_field(self, job, name, *values):
        wait_until(lambda: self.get_job_field(job, name) in values, f"{name} {values}", seconds=300, pause=0.3)

    def start_requeued_job(self, job):
        """Skip the two-minute requeue delay. A restart within the same second would find the credential revoked."""
        self.wait_for_field(job, "JobState", "PENDING")
        self("scontrol", "update", f"job={job}", "StartTime=now+4")


@contextmanager
def start_slurm_cluster(prefix):
    skip_unless(os.geteuid() == 0 and all(map(shutil.which, ["slurmctld", "slurmd", "munged"])), "root and SLURM")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name, Processes(Path(name), prefix) as daemons:
        home = Path(name)
        cluster = SlurmCluster(name, prefix)
        home.chmod(0o755)
        (home / "slurm.conf").write_text(CONFIGURATION.format(home=home))
        (home / "munge.key").touch(0o600)
        (home / "munge.key").write_bytes(os.urandom(128))
        files = [f"--{kind}-file={home}/munge.{kind}" for kind in ("key", "pid", "seed", "log")]
        daemons.start("munged", "--foreground", "--force", f"--socket={home}/munge.sock", *files)
        wait_until((home / "munge.sock").exists, "munged")
        daemons.start("slurmctld", "-D", "-c", env=cluster.env)
        for node in "n1", "n2":
            daemons.start("slurmd", "-D", "-N", node, env=cluster.env)
        wait_until(
            lambda: cluster("sinfo", "-h", "-p", "normal", "-o", "%D %T", check=False) == "2 idle", "nodes", pause=0.3
        )
        try:
            yield cluster
        finally:
            cluster("scancel", "--user=root")
            wait_until(lambda: not cluster("squeue", "-h"), "the jobs to end", pause=0.3)
