"""Train under a real Slurm and a real sshd: with srun, through a requeue, and as an elastic job over ssh.

python -m drills.slurm PACKAGES

PACKAGES is a folder with Debian's packages unpacked in it, which `make drill-slurm` makes. The drill needs root on
Linux. Its two hosts have network, mount and host-name namespaces that are made here, with no route to anywhere else, so
nothing is installed or started on the machine itself. Every wait is bounded, and at the end all it made is removed.
"""

import argparse
import contextlib
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from drills.hosts import HOSTS, Network
from tests.support.jobs import ANYSHARD, ENDLESS, Metrics, running, wait_until
from tests.support.runs import as_argv, assert_on_the_curve

NODES = {"node1": HOSTS[0], "node2": HOSTS[1]}
EXAMPLE = Path(__file__).parents[1] / "examples" / "slurm.sh"
LIMIT_SECONDS = 900
SLURM_CONF = """\
ClusterName=drill
SlurmctldHost=node1({node1})
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
MpiDefault=none
MailProg=/bin/true
SlurmdParameters=config_overrides
ReturnToService=2
SlurmctldPidFile=/run/slurmctld.pid
SlurmdPidFile=/run/slurmd.pid
StateSaveLocation=/run/state
SlurmdSpoolDir=/run/spool
NodeName=node1 NodeAddr={node1} CPUs=2 RealMemory=4000
NodeName=node2 NodeAddr={node2} CPUs=2 RealMemory=4000
PartitionName=all Nodes=node1,node2 Default=YES State=UP
"""


class Cluster:
    def __init__(self, network: Network, packages: Path, folder: Path, daemons: contextlib.ExitStack) -> None:
        self._network, self._packages, self.folder, self._daemons = network, packages, folder, daemons
        self._holders: dict[str, int] = {}
        self.environment = {
            "SLURM_CONF": str(folder / "slurm.conf"),
            "PATH": f"{Path(sys.executable).parent}:/usr/sbin:/usr/bin:/sbin:/bin",
            "TMPDIR": str(folder),
        }

    def start(self) -> None:
        (self.folder / "slurm.conf").write_text(SLURM_CONF.format(**NODES))
        # No cgroup is used. This only keeps slurmd from looking for the machine's.
        (self.folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        (self.folder / "passwd").write_text("root:*:0:0::/root:/bin/sh\nsshd:*:99:99::/run/sshd:/bin/false\n")
        for node in NODES:
            self._boot(node)
        self._daemon("node1", "slurmctld-wlm", "-D")
        workers = [self._daemon(node, "slurmd-wlm", "-D") for node in NODES]
        self.run("node1", "ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", "key")
        options = {"AuthorizedKeysFile": self.folder / "key.pub", "StrictModes": "no", "PasswordAuthentication": "no"}
        settings = [f"-o{name}={value}" for name, value in (options | {"ListenAddress": NODES["node2"]}).items()]
        self._daemon("node2", "/usr/sbin/sshd", "-De", "-f/dev/null", "-h", str(self.folder / "key"), *settings)
        wait_until(self._is_idle, "idle nodes", workers[0])

    def _is_idle(self) -> bool:
        return self.run("node1", "sinfo", "-Nho%T", check=False).split() == ["idle"] * len(NODES)

    def on(self, node: str, *words: str) -> list[str]:
        return ["nsenter", "-t", str(self._holders[node]), "--net", "--mount", "--uts", f"--wdns={self.folder}", *words]

    def run(self, node: str, *words: str, check: bool = True) -> str:
        command, environment = self.on(node, *words), os.environ | self.environment
        return subprocess.run(command, env=environment, check=check, capture_output=True, text=True, timeout=120).stdout

    def job(self, *words: str) -> contextlib.AbstractContextManager[subprocess.Popen[bytes]]:
        return running(self.on("node1", *words), self.folder / "job.log", self.environment)

    def _daemon(self, node: str, *words: str) -> subprocess.Popen[bytes]:
        log = self.folder / "daemons.log"
        return self._daemons.enter_context(running(self.on(node, *words), log, self.environment))

    def _boot(self, node: str) -> None:
        """As on Debian, a host's own name stands for 127.0.1.1 there."""
        hosts = "".join(f"{'127.0.1.1' if name == node else address} {name}\n" for name, address in NODES.items())
        (self.folder / f"{node}.hosts").write_text(f"127.0.0.1 localhost\n{hosts}")
        folder, packages = shlex.quote(str(self.folder)), shlex.quote(str(self._packages))
        script = f"""set -e
            hostname {node}
            mount -t overlay overlay -o lowerdir={packages}/usr:/usr /usr
            mount -t tmpfs tmpfs /run
            mkdir /run/sshd /run/state /run/spool
            mount --bind {folder}/{node}.hosts /etc/hosts
            mount --bind {folder}/passwd /etc/passwd
            touch {folder}/{node}.up
            exec sleep {LIMIT_SECONDS}"""
        command = [*self._network.inside(NODES[node]), "unshare", "--mount", "--uts", "sh", "-c", script]
        holder = self._daemons.enter_context(running(command, self.folder / "daemons.log"))
        wait_until((self.folder / f"{node}.up").exists, f"{node} to be up", holder)
        self._holders[node] = holder.pid


def train_flags(name: str) -> list[str]:
    return as_argv(ENDLESS | {"save": name, "metrics_file": f"{name}.jsonl", "device": "cpu"})


def with_srun(cluster: Cluster) -> None:
    """One task for each device and no other launcher. scancel stops it, and it goes on under another layout."""
    metrics = Metrics(cluster.folder / "plain.jsonl")
    with cluster.job("srun", "-N2", "-n4", "anyshard", "train", *train_flags("plain"), "--tp", "2") as job:
        metrics.process = job
        metrics.await_steps(4)
        cluster.run("node1", "scancel", "--signal=USR1", "--name=anyshard")
        assert job.wait(120) == 0
    last, metrics.process = len(metrics.steps) + 3, None
    # Many scripts export just these, and no local rank.
    by_hand = f"RANK=$SLURM_PROCID WORLD_SIZE=2 MASTER_ADDR=node1 MASTER_PORT=29511 exec {shlex.join(ANYSHARD)} train"
    flags = shlex.join([*train_flags("plain"), "--pp", "2", "--exit-interval", str(last), "--nproc-per-node", "8"])
    with cluster.job("srun", "-N2", "-n2", "sh", "-c", f"{by_hand} {flags}") as job:
        assert job.wait(120) == 0
    assert "--nproc-per-node 8 has no effect" in (cluster.folder / "job.log").read_text()
    report("srun", metrics)


def with_requeue(cluster: Cluster) -> None:
    """The example script, which gets the signal that Slurm sends before a job's time is up."""
    # These hosts have no GPUs.
    lines = [line for line in EXAMPLE.read_text().splitlines() if "--gpus-per-node" not in line]
    (cluster.folder / "batch.sh").write_text("\n".join(lines) + "\n")
    flags = as_argv(ENDLESS | {"kill_switch_path": "enough", "device": "cpu"})
    job = cluster.run("node1", "sbatch", "--parsable", "--nodes=2", "--output=job.log", "batch.sh", *flags).strip()
    metrics = Metrics(cluster.folder / "runs" / job / "metrics.jsonl")
    metrics.await_steps(2)
    cluster.run("node1", "scancel", "--batch", "--signal=USR1", job)
    wait_until(lambda: cluster.run("node1", "squeue", "-ho%T", "-j", job).strip() == "PENDING", "the requeue")
    # Slurm holds a requeued job back for two minutes, and refuses one that starts in the second of its end.
    cluster.run("node1", "scontrol", "update", f"JobId={job}", "StartTime=now+5")
    metrics.await_event("resume")
    metrics.await_steps(2)
    (cluster.folder / "enough").touch()
    wait_until(lambda: "JobState=COMPLETED" in cluster.run("node1", "scontrol", "show", "job", job), "the job's end")
    report("sbatch, requeued", metrics)


def with_ssh(cluster: Cluster) -> None:
    """The launcher starts the other host's agent itself. Then its terminal hangs up."""
    (cluster.folder / "machines").write_text("node1 1\nnode2 1\n")
    ssh = f"ssh -F /dev/null -i {cluster.folder}/key -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null"
    launch = ["anyshard", "launch", "--machine-list", "machines", "--ssh", ssh, "--", "train", *train_flags("ssh")]
    with cluster.job(*launch) as job:
        metrics = Metrics(cluster.folder / "ssh.jsonl", job)
        metrics.await_steps(2)
        job.send_signal(signal.SIGHUP)
        assert job.wait(120) == 0
    assert metrics.events("save")[-1]["iteration"] == len(metrics.steps)
    report("ssh", metrics)


def report(name: str, metrics: Metrics) -> None:
    steps = metrics.steps
    assert [step["iteration"] for step in steps] == list(range(1, len(steps) + 1)), "a step was lost or repeated"
    assert_on_the_curve(steps, ENDLESS)
    print(f"  {name:<18}{len(steps)} steps, none lost or repeated, match the undisturbed run to 1e-4", flush=True)


@contextlib.contextmanager
def cluster_of(packages: Path) -> Iterator[Cluster]:
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.closing(Network()) as network,
        contextlib.ExitStack() as daemons,
    ):
        network.build()
        try:
            (cluster := Cluster(network, packages, Path(folder), daemons)).start()
            yield cluster
        except BaseException:
            for log in Path(folder).glob("*.log"):
                print(f"--- {log.name}\n{log.read_text()[-4000:]}", file=sys.stderr)
            raise


def out_of_time(*_: object) -> None:
    raise TimeoutError(f"the drill has run for {LIMIT_SECONDS} s")


def main() -> None:
    drills = {"srun": with_srun, "requeue": with_requeue, "ssh": with_ssh}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("packages", type=Path)
    parser.add_argument("--only", choices=list(drills))
    options = parser.parse_args()
    if os.geteuid() or not all(map(shutil.which, ("ip", "unshare", "nsenter"))):
        sys.exit("This drill makes namespaces, for which it needs root, iproute2 and util-linux.")
    signal.signal(signal.SIGALRM, out_of_time)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    signal.alarm(LIMIT_SECONDS)
    print(f"{len(NODES)} hosts with Slurm and sshd", flush=True)
    with cluster_of(options.packages.resolve()) as cluster:
        for name in [options.only] if options.only else drills:
            drills[name](cluster)


if __name__ == "__main__":
    main()
