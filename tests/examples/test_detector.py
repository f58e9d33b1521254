import re
import sys

from tests.harness import ROOT, run


def test_it_finds_the_digits_without_a_warning(tmp_path):
    script = ROOT / "examples" / "detector" / "train.py"
    result = run([sys.executable, script, "--pictures=3000", "--epochs=5"], tmp_path)
    recall, precision, named = map(float, re.findall(r"\d\.\d+", result.stdout))
    assert min(recall, precision) > 0.8
    assert named > 0.25  # chance is 0.1
    assert "TFSparkWarning" not in result.stderr
