"""tfspark as users get it: installed outside the checkout, and packed for ``spark-submit``."""

import re
import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.harness import ROOT, run

pytestmark = [pytest.mark.cluster, pytest.mark.starts_spark, pytest.mark.timeout(1500)]
OUTSIDE = {"PYTHONPATH": "", "timeout": 900}


def install(folder, *requirements):
    """Into that folder's environment, at the versions that the other tests use."""
    if not folder.exists():
        subprocess.run([sys._base_executable, "-m", "venv", folder], check=True)
    pip = [folder / "bin" / "pip", "install", "--quiet", "--constraint", ROOT / "constraints.txt"]
    run([*pip, *requirements], folder.parent, **OUTSIDE)
    return folder / "bin"


def assert_trains_and_lints(tools, folder):
    program = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    (folder / "train.py").write_text(program)
    assert program.endswith("# " + run([tools / "python", "train.py"], folder, **OUTSIDE).stdout)
    (folder / "wrong.py").write_text(
        program.replace("(y, x @ weights)", "(y, x @ weights + y[:, 0])")
    )
    result = run([tools / "shape-lint", "wrong.py"], folder, check=False, **OUTSIDE)
    assert (result.returncode, "wrong.py:" in result.stdout) == (1, True), result.stderr


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(["git", "clone", "--quiet", ROOT, "clone"], folder)
    run([sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "./clone"], folder)
    (built,) = folder.glob("tfspark-*.whl")
    return built


@pytest.fixture(scope="module")
def tools(wheel, tmp_path_factory):
    folder = tmp_path_factory.mktemp("installed") / "env"
    yield install(folder, f"{wheel}[examples]")
    shutil.rmtree(folder)


def test_the_wheel(wheel, tools, tmp_path):
    assert "tfspark/py.typed" in zipfile.ZipFile(wheel).namelist()
    assert_trains_and_lints(tools, tmp_path)
    (tmp_path / "typed.py").write_text("from tfspark import Adam, Adamm\nreveal_type(Adam())\n")
    mypy = [sys.executable, "-m", "mypy", "--python-executable", tools / "python", "typed.py"]
    report = run(mypy, tmp_path, check=False, **OUTSIDE).stdout
    assert 'has no attribute "Adamm"' in report
    assert "tfspark.optim.methods.adam.Adam" in report


def test_spark_submit_with_a_packed_environment(tools, tmp_path):
    """The executors' only Python with any package is the archive's, so MPICH loads from there."""
    packer = [sys.executable, "-m", "venv_pack", "--quiet", "--prefix", tools.parent]
    run([*packer, "--compress-level", "0", "--output", "env.tar.gz"], tmp_path, **OUTSIDE)
    (tmp_path / "probe.py").write_text(
        "import os, runpy, sys, threading, time, psutil\n"
        "def watch():\n"
        "    while True:\n"
        "        for process in psutil.process_iter():\n"
        "            try:\n"
        "                if os.getsid(process.pid) != os.getsid(0):\n"
        "                    continue\n"
        "                if 'tfspark.worker.fork_server' not in process.cmdline():\n"
        "                    continue\n"
        "                for area in process.memory_maps():\n"
        "                    if '/libmpi.so' in area.path:\n"
        "                        return print('loaded', area.path)\n"
        "            except (psutil.Error, OSError):\n"
        "                pass\n"
        "        time.sleep(1)\n"
        "threading.Thread(target=watch, daemon=True).start()\n"
        "sys.path.insert(0, sys.argv.pop(1))\n"
        "runpy.run_module('train', run_name='__main__')\n"
    )
    submit = [tools / "spark-submit", "--master", "local-cluster[2,1,1024]"]
    submit += ["--archives", "env.tar.gz#env", "--conf", "spark.pyspark.python=./env/bin/python"]
    submit += ["--conf", f"spark.pyspark.driver.python={tools / 'python'}"]
    path = {"PATH": f"{tools}:/usr/bin:/bin", **OUTSIDE}
    output = run([*submit, "probe.py", ROOT / "examples" / "lenet", "--epochs=1"], tmp_path, **path)
    assert "training on 2 workers" in output.stdout
    assert float(re.search(r"held-out images: (\S+)", output.stdout)[1]) > 0.9
    assert re.search(r"loaded /.*/work/app-.*/env/lib/libmpi", output.stdout)

    script = ROOT / "examples" / "lenet" / "train.py"
    command = [tools / "spark-submit", "--master", "local[1]", script, "--workers=2"]
    failed = run(command, tmp_path, check=False, **path)
    assert failed.returncode == 1
    assert "ClusterError: num_workers=2" in failed.stdout


def test_a_git_url_beside_tensorflow_cpu_and_a_clusters_own_spark(tmp_path):
    """By the recipe in ``docs/installing.md``."""
    import pyspark
    import tensorflow

    tools = install(tmp_path / "env", f"tensorflow-cpu=={tensorflow.__version__}")
    install(tmp_path / "env", "--no-deps", f"tfspark @ git+file://localhost{ROOT}")
    recipe = (ROOT / "docs" / "installing.md").read_text()
    others = re.search(r"^pip install (cryptography .*)$", recipe, re.M)[1]
    install(tmp_path / "env", *others.split())
    listed = run([tools / "pip", "list", "--format=freeze"], tmp_path, **OUTSIDE).stdout
    assert not re.search(r"^(tensorflow|pyspark)==", listed, re.M)

    spark = pyspark.__path__[0]  # laid out as a Spark distribution is
    libraries = ":".join(map(str, (ROOT / spark / "python" / "lib").glob("*.zip")))
    program = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    (tmp_path / "train.py").write_text(program)
    settings = {**OUTSIDE, "SPARK_HOME": spark, "PYSPARK_PYTHON": str(tools / "python")}
    result = run([f"{spark}/bin/spark-submit", "train.py"], tmp_path, **settings)
    assert "[ 2. -3.]" in result.stdout
    lint = run(
        [tools / "shape-lint", "train.py"], tmp_path, **{**settings, "PYTHONPATH": libraries}
    )
    assert (lint.returncode, lint.stdout) == (0, "shape-lint: no findings\n")
    shutil.rmtree(tmp_path / "env")
