"""Which files the command runs, by itself and as a pre-commit hook."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.lint.test_cli import notebook, write
from tests.lint.test_script_run import FAULTY_FIT, MODELS
from tfspark.lint.cli.discovery import expand, uses_tensorflow

TRAINS = "import keras\nkeras.Sequential().fit()\n"


def git(*arguments):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
    return subprocess.check_output(["git", *identity, *arguments], text=True).strip()


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("import numpy, sklearn.svm, helpers  # not keras", False),
        ("from tensorflow import keras", True),
        ("def main():\n    import tf_keras", True),
        ("from tfspark import TFOptimizer", True),
        ("from transformers import TFAutoModel", True),
        ("import importlib\nimportlib.import_module('keras')", True),
        ("from nets import deep", True),
        ("import nets.shallow", False),
        ("import nets.again", True),
    ],
)
def test_imports_are_followed_through_the_users_modules(source, expected):
    write("helpers.py", "import helpers, os\n")
    write("nets/deep.py", "import keras\n")
    write("nets/shallow.py", "import helpers\n")
    write("nets/again.py", "from .deep import *\n")
    assert uses_tensorflow(write("jobs/run.py", source)) == expected


@pytest.mark.parametrize("has_git", [True, False])
def test_a_folder_gives_its_training_scripts(has_git):
    for name in ("a.py", "jobs/b.py", "ignored/c.py", ".venv/d.py", "old/e.py", "test_a.py"):
        write(name, TRAINS)
    write("library.py", "import keras\ndef train():\n    keras.Sequential().fit()\n")
    write("main.py", "import library\nif __name__ == '__main__':\n    library.train()\n")
    write("svm.py", "import sklearn.svm\nsklearn.svm.SVC().fit()\n")
    write("plots.py", "import keras\nprint(keras.__version__)\n")
    write("jobs/book.ipynb", notebook("!pip install keras", TRAINS))
    write("pyproject.toml", '[tool.shape-lint]\nexclude = ["old"]\n')
    Path(".gitignore").write_text("ignored/\n")
    if has_git:
        git("init", "-q")
    found = ["a.py", *["ignored/c.py"] * (not has_git), "jobs/b.py", "jobs/book.ipynb", "main.py"]
    assert expand(".") == found


def test_scripts_run_side_by_side():
    timed = "import sys, time\nstart = time.time()\ntime.sleep(3)\nprint(start, time.time())\n"
    for name in ("a.py", "b.py"):
        write(name, f"if False: import keras; keras.fit()\n{timed}")
    command = [sys.executable, "-m", "tfspark.lint.cli", ".", "--jobs", "2", "--verbose"]
    ran = subprocess.run(command, capture_output=True, text=True)
    spans = [list(map(float, line.split())) for line in ran.stderr.splitlines()[:2]]
    assert ran.stdout == "shape-lint: 0 checked, 2 skipped\n"
    assert max(start for start, _ in spans) < min(end for _, end in spans)


def test_the_hook_under_pre_commit(tmp_path, monkeypatch):
    monkeypatch.setenv("PRE_COMMIT_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("PATH", sysconfig.get_path("scripts"), prepend=os.pathsep)
    git("init", "-q", "hooks")
    shutil.copy(Path(__file__).parents[2] / ".pre-commit-hooks.yaml", "hooks")
    git("-C", "hooks", "add", ".")
    git("-C", "hooks", "commit", "-qm", "Add the hook")
    hook = f"{{repo: {tmp_path / 'hooks'}, rev: '{git('-C', 'hooks', 'rev-parse', 'HEAD')}'"
    git("init", "-q", "project")
    monkeypatch.chdir("project")
    Path(".pre-commit-config.yaml").write_text(f"repos: [{hook}, hooks: [{{id: shape-lint}}]}}]")
    subprocess.run([sys.executable, "-m", "pre_commit", "install"], check=True)

    def commit():
        git("add", ".")
        command = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.invalid", "commit"]
        return subprocess.run([*command, "-m", "Train"], capture_output=True, text=True)

    write("train_test_split.py", "open('ran', 'w')\n")
    write("train_on_cluster.py", "raise SystemExit('give --cluster')\nimport keras\n")
    passed = commit()
    assert passed.returncode == 0 and not Path("ran").exists(), passed.stderr
    assert "train_on_cluster.py: skipped: it exited (give --cluster)" in passed.stderr
    write("train.py", MODELS + FAULTY_FIT)
    failed = commit()
    assert failed.returncode == 1 and "error[label-encoding]" in failed.stderr
