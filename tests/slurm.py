"""A SLURM cluster of two hosts, both on this machine's loopback address. It needs root."""

import os
import socket
import subprocess
import sys
from pathlib import Path

from support import ENVIRONMENT, free_ports, until

CONFIGURATION = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
AuthInfo=socket={home}/munge.socket,cred_expire=5
SlurmUser=root
StateSaveLocation={home}
SlurmdSpoolDir={home}/%n
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/%n.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
MpiDefault=none
MailProg=/bin/true
NodeName=a NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[1]} CPUs=2
NodeName=b NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[2]} CPUs=2
PartitionName=usual Nodes=a,b Default=YES PriorityTier=1
PartitionName=urgent Nodes=a,b PriorityTier=2
"""


class Cluster:
    def __init__(self, home, spawn):
        self.home, host = home, socket.gethostname().split(".")[0]
        text = CONFIGURATION.format(home=home, host=host, ports=free_ports(3))
        (home / "slurm.conf").write_text(text)
        (home / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        (home / "munge.key").write_bytes(os.urandom(128))
        (home / "munge.key").chmod(0o600)
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        self.environment = {"SLURM_CONF": str(home / "slurm.conf"), "PATH": path}
        files = {"socket": "socket", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
        places = [f"--{option}={home}/munge.{end}" for option, end in files.items()]
        self.daemons = [spawn("munged", "--foreground", "--force", *places)]
        until((home / "munge.socket").exists)
        for command in (["slurmctld"], ["slurmd", "-N", "a"], ["slurmd", "-N", "b"]):
            self.daemons.append(spawn(*command, "-D", env=self.environment))
        until(lambda: set(self.run("sinfo", "-hN", "-o%t").split()) == {"idle"}, 60)

    def run(self, *command, **variables):
        environment = os.environ | ENVIRONMENT | self.environment | variables
        done = subprocess.run(
            list(map(str, command)), env=environment, cwd=self.home, capture_output=True, text=True
        )
        assert not done.returncode, done.stderr
        return done.stdout

    def submit(self, *arguments, **variables):
        return self.run("sbatch", "--parsable", *arguments, **variables).strip()

    def facts(self, job, key):
        """One value for a job, or for each task of an array."""
        words = self.run("scontrol", "show", "job", job).split()
        return [word.partition("=")[2] for word in words if word.startswith(f"{key}=")]

    def completes(self, job):
        until(lambda: not self.run("squeue", "-h", "-j", job), 240)
        output = "".join(path.read_text() for path in self.home.glob(f"slurm-{job}*.out"))
        assert set(self.facts(job, "JobState")) == {"COMPLETED"}, output
        return output

    def stop(self):
        self.run("scancel", "--me")
        until(lambda: not self.run("squeue", "-h"), 60)
        for daemon in reversed(self.daemons):
            daemon.terminate()
            daemon.wait(30)
