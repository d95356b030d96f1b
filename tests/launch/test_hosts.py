"""Jobs of several agents. A stand-in for ssh starts them on this machine, and they meet over loopback."""

import http.server
import json
import os
import shutil
import signal
import socket
import subprocess
import threading

import psutil
import pytest
from torch.distributed.elastic.rendezvous import RendezvousConnectionError

from anyshard.config.launch import Endpoint
from anyshard.errors import InputError
from anyshard.launch.elastic.etcd import EtcdStore
from anyshard.launch.elastic.stores import HostedStore, RemoteStore
from tests.support.jobs import ANYSHARD, ENDLESS, await_end, free_port, running, wait_until
from tests.support.runs import assert_on_the_curve

HOSTILE = ["$(touch owned)", "`touch owned`", "; touch owned #", "it's", '"', "a  b\n*", "", "\\", "~", "--", "-x"]


@pytest.fixture
def launcher(tmp_path):
    """Like ssh, the stand-in joins what follows the host's name and hands that to a shell in another folder."""
    ssh = tmp_path / "stand-in"
    ssh.write_text(
        '#!/bin/sh\nwhile case "$1" in -o) shift 2;; -*) shift;; *) false;; esac; do :; done\n'
        f'[ "$1" = dead ] && exit 255\necho $$ > "{tmp_path}/$1.pid"; shift; cd /; exec sh -c "$*"\n'
    )
    ssh.chmod(0o755)
    return ["--ssh", str(ssh), "--rdzv-endpoint", "127.0.0.1:0", "--host-timeout", "60"]


def test_a_host_joins_over_ssh_gets_its_words_as_typed_and_leaves_on_sigterm(job, launcher, capfd):
    (job.folder / "my script;.py").write_text(
        "import json, os, sys, anyshard\n"
        "words = sys.argv[sys.argv.index('--words') :]\n"
        "json.dump([words[1:], os.environ['GREETING']], open(f'words{os.environ[\"RANK\"]}', 'w'))\n"
        "anyshard.train(anyshard.parse_args(sys.argv[1 : -len(words)]).config)\n"
    )
    (job.folder / "env $x").write_text("# A comment.\nexport GREETING='$(touch owned) there'\n")

    def drive():
        job.metrics.await_steps(1)
        job.list.write_text("dead 1\n")
        said = []
        wait_until(lambda: said.append(capfd.readouterr().err) or "dead in the" in "".join(said), "a warning", job)
        job.metrics.await_steps(1)
        job.list.write_text("beta 2\nlocalhost 1\ndead 1\n")
        job.metrics.await_steps(3)
        agent = psutil.Process(int((job.folder / "beta.pid").read_text()))
        family = [agent, *agent.children(recursive=True)]
        agent.terminate()
        job.metrics.await_steps(1)
        await_end(family)

    words = ["my script;.py", *job.flags(ENDLESS), "--words", *HOSTILE]
    try:
        assert job.run("localhost 1\n", words, drive, [*launcher, "--env-file", "env $x"]) == 0
    finally:
        os.environ.pop("GREETING", None)
    hosts = [round["hosts"] for round in job.metrics.events("round")]
    assert hosts == [{"localhost": 1}, {"beta": 2, "localhost": 1}, {"localhost": 1}]
    assert json.loads((job.folder / "words1").read_text()) == [HOSTILE, "$(touch owned) there"]
    assert not (job.folder / "owned").exists()
    steps = job.metrics.steps
    assert [step["iteration"] for step in steps] == list(range(1, len(steps) + 1))
    assert_on_the_curve(steps, ENDLESS)


@pytest.mark.slow
def test_the_same_command_on_every_host_needs_no_ssh_and_outlives_one_of_them(job):
    job.list.write_text("alpha 1\nbeta 1\n")
    common = [
        *ANYSHARD,
        "launch",
        "--machine-list",
        str(job.list),
        "--no-ssh",
        "--rdzv-endpoint",
        f"127.0.0.1:{free_port()}",
    ]
    words = ["--", "train", *job.flags(ENDLESS | {"save_interval": 5})]
    with (
        running([*common, "--host", "beta", "--join", *words], job.folder / "log") as beta,
        running([*common, "--host", "alpha", *words], job.folder / "log") as alpha,
    ):
        job.metrics.process = alpha
        job.metrics.await_steps(2, count=6)
        beta.kill()
        assert job.metrics.await_event("host_lost")["hosts"] == ["beta"]
        job.metrics.await_steps(1, count=6)
        alpha.send_signal(signal.SIGTERM)
        assert alpha.wait() == 0
    assert job.metrics.events("failure") == []
    assert_on_the_curve(job.metrics.steps, ENDLESS)


def check_board(board):
    assert board.read(["a", "b"]) == [b"", b""]
    assert board.swap("a", b"", b"1") and not board.swap("a", b"", b"2") and not board.swap("b", b"1", b"2")
    assert board.swap("a", b"1", b"3") and not board.swap("a", b"1", b"4")
    assert board.read([*map(str, range(200)), "a"]) == [b""] * 200 + [b"3"]


def test_the_built_in_store_keeps_its_content_when_it_opens_a_port_and_its_loss_is_an_error():
    hosted = HostedStore()
    assert hosted.swap("early", b"", b"kept") and hosted.endpoint is None
    hosted.listen("127.0.0.1")
    remote = RemoteStore(hosted.endpoint, 60)
    check_board(remote)
    assert remote.read(["early"]) == [b"kept"] and hosted.read(["a"]) == [b"3"]
    del hosted
    with pytest.raises(RendezvousConnectionError):
        remote.read(["a"])


def test_a_store_that_never_answers_does_not_hold_up_its_caller():
    with socket.create_server(("127.0.0.1", 0)) as mute:
        endpoint = Endpoint(*mute.getsockname())
        for board in (RemoteStore(endpoint, 0.2), EtcdStore([endpoint], 0.2)):
            with pytest.raises(RendezvousConnectionError):
                board.read(["a"])


@pytest.mark.skipif(not shutil.which("etcd"), reason="etcd is not installed")
def test_etcd_serves_as_the_store_and_a_dead_member_is_passed_over(tmp_path):
    client, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    flags = {"data-dir": tmp_path / "etcd", "listen-peer-urls": peer}
    flags |= {"listen-client-urls": client, "advertise-client-urls": client}
    board = EtcdStore([Endpoint("127.0.0.1", free_port()), Endpoint("127.0.0.1", int(client.split(":")[2]))], 30)

    def answers():
        try:
            return board.read(["a"])
        except RendezvousConnectionError:
            return None

    with running(["etcd", *(f"--{name}={value}" for name, value in flags.items())], tmp_path / "log") as etcd:
        wait_until(answers, "etcd's first answer", etcd)
        check_board(board)


def test_help_and_flag_errors_do_not_import_torch():
    code = "import sys; from anyshard.cli.main import main; main(['launch', '--help']); main(['launch', '--x'])"
    code += "; sys.exit('torch' in sys.modules)"
    done = subprocess.run([ANYSHARD[0], "-c", code], capture_output=True, text=True)
    assert done.returncode == 0 and "--machine-list" in done.stdout and "unknown flag --x" in done.stderr


def test_an_etcd_that_wants_a_user_name_is_refused_by_name():
    class Guarded(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(400)
            self.end_headers()
            self.wfile.write(b'{"error": "etcdserver: user name is empty", "code": 3}')

    with http.server.HTTPServer(("127.0.0.1", 0), Guarded) as server:
        threading.Thread(target=server.handle_request).start()
        with pytest.raises(InputError, match="authentication turned on"):
            EtcdStore([Endpoint("127.0.0.1", server.server_port, False)], 10).read(["key"])
