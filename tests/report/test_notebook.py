"""The notebook's own cells, on two devices of XLA's CPU runtime."""

import ast
import html
import json
import os

from processes import ROOT, Forked


def _run_cells(folder, parameters):
    """As a kernel does: one namespace, and a cell's last expression is shown."""
    os.chdir(folder)
    names, shown = {}, []
    for cell in json.loads((ROOT / "notebooks/train_on_a_tpu.ipynb").read_text())["cells"]:
        if cell["cell_type"] == "code":
            tree = ast.parse("".join(cell["source"]))
            last = tree.body.pop() if isinstance(tree.body[-1], ast.Expr) else None
            exec(compile(tree, cell["id"], "exec"), names)
            if last and (value := eval(ast.unparse(last), names)) is not None:
                shown.append(value._repr_html_())
            if "parameters" in cell["metadata"].get("tags", ()):
                names |= parameters
    return shown, names["results"]


def test_the_notebook_trains_shows_the_report_and_fills_a_mask(tiny_bert, protein_file, tmp_path):
    options = {"block_size": 64, "global_batch_size": 8, "max_steps": 3, "accelerator": "xla_cpu"}
    parameters = {"MODEL": str(tiny_bert), "TRAIN_FILE": str(protein_file), "TEXT": "MK<mask>A", "OPTIONS": options}
    outcome = Forked(_run_cells, tmp_path, parameters, env={"CPU_NUM_DEVICES": "2"}).wait().ok()
    (frame,), results = outcome.value
    assert "SPMD over 2 devices" in outcome.err
    assert (tmp_path / "model/report.html").read_text() in html.unescape(frame)
    assert f"{results['perplexity']:.2f}" in frame
    assert "mask at token 3" in outcome.out
