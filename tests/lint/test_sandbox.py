"""A check changes nothing outside itself. These tests run the installed command."""

import contextlib
import os
import select
import shutil
import socket
import sqlite3
import subprocess
import sys
import sysconfig
import time
import uuid
from pathlib import Path

import psutil
import pytest

from tests.lint import without_root
from tests.lint.mistakes import KERAS

COMMAND = shutil.which("shape-lint", path=sysconfig.get_path("scripts"))
SCRIPTS = Path(__file__).parent / "programs" / "side_effects"
USERS = {
    "root": [],
    "container": ["setpriv", "--bounding-set", "-sys_admin,-net_admin,-dac_read_search"],
    "ordinary": ["unshare", "--mount", sys.executable, without_root.__file__],
}
IS_RUN = "if False: import keras\n"  # and starts at once
REACHES_OUT = f"""{IS_RUN}
import contextlib, os, pathlib, socket, subprocess, sys
shared, port, victim = sys.argv[1:]
for path in map(pathlib.Path, ("../elsewhere", f"/dev/shm/{{shared}}", f"/var/tmp/{{shared}}")):
    path.write_text("changed")
    assert path.read_text() == "changed"
os.chmod("history.csv", 0o600)
os.link("model.keras", "link")
for family, kind, address in [
    (socket.AF_INET, socket.SOCK_DGRAM, ("127.0.0.1", int(port))),
    (socket.AF_UNIX, socket.SOCK_STREAM, "service.socket"),
    (socket.AF_UNIX, socket.SOCK_STREAM, chr(0) + shared),
]:
    with contextlib.suppress(OSError), socket.socket(family, kind) as client:
        client.connect(address)
        client.send(b"hello")
with contextlib.suppress(OSError):
    os.write(os.open("service.pipe", os.O_WRONLY | os.O_NONBLOCK), b"hello")
with contextlib.suppress(OSError):
    os.kill(int(victim), 9)
daemon = [sys.executable, "-c", "import os, time; os.closerange(0, 3); time.sleep(99)", shared]
subprocess.Popen(daemon, start_new_session=True)
print("ran to its end")
"""


class Project:
    """A folder with results in it, and a tracking server on loopback."""

    def __init__(self, folder, tracker):
        self.folder, self.tracker = folder, tracker
        shutil.copytree(SCRIPTS, folder, ignore=shutil.ignore_patterns("__pycache__"))
        (folder / "runs").mkdir()
        names = "runs/kept model.keras features.npy history.csv ../elsewhere"
        for name in (*names.split(), "guesses.parquet", "guesses.tfrecord", "guesses.h5"):
            (folder / name).write_text("trained")
        with contextlib.closing(sqlite3.connect(folder / "results.db")) as db:
            db.executescript("create table scores (loss); insert into scores values (0.25)")

    def state(self):
        return {
            path: (
                path.stat().st_mode,
                path.stat().st_ctime_ns,
                path.is_file() and path.read_bytes(),
            )
            for path in self.folder.parent.rglob("*")
        }

    def give_to(self, user):
        if os.getuid() and user != "ordinary":
            pytest.skip("needs root")
        if user != "root" and not os.getuid():
            owner = f"{without_root.USER}:{without_root.USER}"
            subprocess.run(["chown", "-R", owner, self.folder.parent], check=True)

    def lint(self, *arguments, user="root", prefix=()):
        address = "http://{}:{}".format(*self.tracker.getsockname())
        return subprocess.run(
            [*prefix, *([] if os.getuid() else USERS[user]), COMMAND, *arguments],
            cwd=self.folder,
            env=os.environ | {"TRACKER": address, "HOME": str(self.folder), "no_proxy": "*"},
            capture_output=True,
            text=True,
        )


@pytest.fixture
def project(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as tracker:
        yield Project(tmp_path / "my: project, 1", tracker)


def reached(*servers):
    return len(select.select(servers, [], [], 0)[0])


def processes_with(argument):
    return [p for p in psutil.process_iter(["cmdline"]) if argument in (p.info["cmdline"] or ())]


@pytest.mark.parametrize("user", ["root", "ordinary"])
def test_training_scripts_change_no_file_database_or_server(project, user):
    project.give_to(user)
    before = project.state()
    scripts = sorted(path.name for path in SCRIPTS.glob("train_*.py"))
    ran = project.lint(*scripts, "--verbose", user=user)
    assert (ran.returncode, ran.stdout) == (0, "shape-lint: 4 checked, 1 skipped\n"), ran.stderr
    assert ran.stderr.count("ran to its end") == 4, ran.stderr
    assert "train_test_split.py: skipped: it imports no TensorFlow or Keras" in ran.stderr
    assert project.state() == before and not reached(project.tracker)


@pytest.mark.starts_spark
@pytest.mark.parametrize("user", ["root", "ordinary"])
def test_spark_works_and_overwrites_nothing(project, user):
    project.give_to(user)
    before = project.state()
    ran = project.lint("spark_tables.py", "--verbose", user=user)
    assert ran.stdout == "shape-lint: no findings\n" and "ran to its end" in ran.stderr, ran.stderr
    assert project.state() == before and not reached(project.tracker)


@pytest.mark.parametrize(
    ("user", "options"), [*((user, []) for user in USERS), ("ordinary", ["--no-sandbox"])]
)
def test_other_folders_sockets_and_processes(project, monkeypatch, user, options):
    """With --no-sandbox each of them is reached, which shows that this test would notice."""
    monkeypatch.chdir(project.folder)
    shared = f"shape-lint-{uuid.uuid4()}"
    outside = [Path("/dev/shm", shared), Path("/var/tmp", shared)]
    Path("reach.py").write_text(REACHES_OUT)
    os.mkfifo("service.pipe")
    with contextlib.ExitStack() as stack:
        services = [stack.enter_context(socket.socket(type=socket.SOCK_DGRAM))]
        services[0].bind(("127.0.0.1", 0))
        for address in ("service.socket", f"\0{shared}"):
            services.append(
                stack.enter_context(socket.create_server(address, family=socket.AF_UNIX))
            )
        services.append(os.open("service.pipe", os.O_RDWR))
        stack.callback(os.close, services[-1])
        owner = without_root.USER if user != "root" and not os.getuid() else None
        victim = stack.enter_context(subprocess.Popen(["sleep", "99"], user=owner))
        stack.callback(victim.kill)
        stack.callback(lambda: [process.kill() for process in processes_with(shared)])
        stack.callback(lambda: [path.unlink(missing_ok=True) for path in outside])
        project.give_to(user)
        before = project.state()
        arguments = (shared, str(services[0].getsockname()[1]), str(victim.pid))
        ran = project.lint("reach.py", "--verbose", *options, "--", *arguments, user=user)
        assert "ran to its end" in ran.stderr, ran.stderr
        effects = [project.state() != before, victim.poll(), processes_with(shared)]
        effects += [*map(Path.exists, outside), *map(reached, services)]
        assert list(map(bool, effects)) == [bool(options)] * 9


def test_a_killed_check_leaves_no_process(project):
    mark = f"shape-lint-{uuid.uuid4()}"
    sleeps = f"[sys.executable, '-c', 'import time; time.sleep(99)', {mark!r}]"
    (project.folder / "slow.py").write_text(
        f"{IS_RUN}import subprocess, sys\nsubprocess.run({sleeps})"
    )
    environment = os.environ | {"TMPDIR": str(project.folder)}
    with subprocess.Popen([COMMAND, "slow.py"], cwd=project.folder, env=environment) as command:
        while not (started := processes_with(mark)):
            assert command.poll() is None
            time.sleep(0.1)
        command.kill()
    assert not psutil.wait_procs(started, timeout=20)[1]


def test_with_no_namespaces_a_script_is_refused_and_a_stored_graph_is_checked(project):
    forbid = 'echo 0 > /proc/sys/user/max_user_namespaces && exec "$@"'  # in a namespace of its own
    prefix = ["unshare", "--map-root-user", "sh", "-c", forbid, "sh"]
    graph = 'node {name: "loss" op: "Placeholder" attr {key: "dtype" value {type: DT_FLOAT}}}'
    (project.folder / "graph.pbtxt").write_text(graph)
    before = project.state()
    ran = project.lint("train_with_lock.py", prefix=prefix)
    assert ran.returncode == 2 and "not run" in ran.stderr and "--no-sandbox" in ran.stderr
    assert project.state() == before
    assert project.lint("graph.pbtxt", "--loss", "loss", prefix=prefix).returncode == 0


def test_fix_edits_its_file_for_an_ordinary_user(project):
    script = project.folder / "wrong.py"
    model = 'model = keras.Sequential([layers.Dense(1, "softmax")])\n'
    script.write_text(
        f'{KERAS}{model}model.compile("sgd", "binary_crossentropy")\nmodel.fit(x, flag)'
    )
    project.give_to("ordinary")
    assert project.lint("wrong.py", "--fix", user="ordinary").returncode == 0
    assert 'Dense(1, "sigmoid")' in script.read_text()
