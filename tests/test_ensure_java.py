"""``scripts/ensure-java``, on a PATH that has only stand-ins."""

import shutil
import subprocess

import pytest

from tests.cluster.scripts import executable
from tests.harness import ROOT


def java(version):
    return f"echo 'openjdk version \"{version}\" 2025-01-01' >&2"


@pytest.fixture
def ensure(tmp_path):
    for tool in ("sh", "sed", "cp"):
        (tmp_path / tool).symlink_to(shutil.which(tool))
    executable(tmp_path / "new-java", java("17.0.15"))

    def run(user, **tools):
        for name, script in {"id": f"echo {user}", **tools}.items():
            executable(tmp_path / name.replace("_", "-"), script)
        command = [ROOT / "scripts" / "ensure-java", "jdk"]
        options = {"capture_output": True, "text": True, "timeout": 60}
        return subprocess.run(command, cwd=tmp_path, env={"PATH": str(tmp_path)}, **options)

    return run


def test_a_new_enough_java_is_left_alone(ensure):
    result = ensure(0, java=java("21"), apt_get="echo installing")
    assert (result.returncode, result.stdout) == (0, "")


def test_an_old_java_is_replaced_through_the_package_manager(ensure):
    result = ensure(0, java=java("1.8.0_292"), apt_get='echo "$@"; cp new-java java')
    assert result.returncode == 0
    assert "install -y -qq openjdk-17-jre-headless" in result.stdout


def test_without_root_conda_is_used(ensure, tmp_path):
    result = ensure(1000, apt_get="exit 1", micromamba='echo "$@"')
    assert result.returncode == 0
    assert f"-p {tmp_path}/jdk" in result.stdout


def test_otherwise_the_command_is_printed(ensure):
    result = ensure(1000, apt_get="exit 1")
    assert result.returncode == 1
    assert result.stderr.startswith("Spark needs Java 17 or newer. Run: sudo sh -c 'apt-get")
