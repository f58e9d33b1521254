"""Executes the notebook in a real kernel, and then uses it as people do."""

import os
import re
import threading

import nbformat
import pytest
from nbclient import NotebookClient

from tests.harness import ROOT, fresh_environment

pytestmark = pytest.mark.starts_spark
ENDLESS = """
before = optimizer.sess.run(tf.trainable_variables()[-1])
optimizer.optimize(MaxEpoch(10**6))
"""
AFTERWARDS = """
print((optimizer.sess.run(tf.trainable_variables()[-1]) != before).any(), sc.range(3).sum())
"""


def tagged(notebook, tag):
    return next(cell for cell in notebook.cells if tag in cell.metadata.get("tags", ()))


def outputs(cell, kind):
    return [output for output in cell.outputs if output.output_type == kind]


def printed(cell):
    return "".join(output.text for output in outputs(cell, "stream") if output.name == "stdout")


class Interrupting(NotebookClient):
    """Presses the stop button once the endless cell shows the bar of its steps."""

    def process_message(self, message, cell, index):
        is_bar = message["msg_type"] == "display_data" and ", step " in str(message["content"])
        if cell.source == ENDLESS and is_bar:
            threading.Thread(target=os.killpg, args=[self.km.provisioner.pgid, 2]).start()
        return super().process_message(message, cell, index)


@pytest.fixture(scope="module")
def notebook(tmp_path_factory):
    notebook = nbformat.read(ROOT / "examples" / "quickstart.ipynb", 4)
    again = [tagged(notebook, tag).source for tag in ("data", "train", "predict")]
    notebook.cells += map(nbformat.v4.new_code_cell, [*again, ENDLESS, AFTERWARDS])
    notebook.cells[-2].metadata["tags"] = ["raises-exception"]
    folder = tmp_path_factory.mktemp("notebook")
    client = Interrupting(notebook, timeout=200, resources={"metadata": {"path": folder}})
    # Unix sockets, so that the kernel opens no port.
    client.km = client.create_kernel_manager()
    client.km.transport, client.km.ip = "ipc", str(folder / "kernel")
    client.execute(env=fresh_environment(IPYTHONDIR=str(folder)), cleanup_kc=True)
    nbformat.write(notebook, folder / "executed.ipynb")
    return notebook


def test_the_shape_error_points_at_the_cell(notebook):
    (error,) = outputs(tagged(notebook, "raises-exception"), "error")
    assert error.ename == "ShapeError"
    assert re.search(r"--> Cell In\[3\], line \d+ +loss = ", error.evalue)


def test_training_shows_one_bar_a_table_and_a_plot(notebook):
    cell = tagged(notebook, "train")
    (bar,) = (each for each in outputs(cell, "display_data") if any(each.data.values()))
    assert '<progress value="184" max="184">' in bar.data["text/html"]
    (table,) = outputs(cell, "execute_result")
    assert "<th>Top1Accuracy</th>" in table.data["text/html"]
    (plot,) = notebook.cells[notebook.cells.index(cell) + 1].outputs
    assert "image/png" in plot.data


def test_it_predicts_and_does_so_again_beside_stale_placeholders_and_variables(notebook):
    for cell in (tagged(notebook, "predict"), notebook.cells[-3]):
        assert int(re.search(r"right: (\d+) of 360", printed(cell))[1]) > 340


def test_an_interrupt_stops_training_and_keeps_the_weights(notebook):
    assert [error.ename for error in outputs(notebook.cells[-2], "error")] == ["KeyboardInterrupt"]
    assert printed(notebook.cells[-1]) == "True 3\n"
