"""The examples in the README and the manual run, and so does the demo."""

import re
import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import infogeo_jax as ig

ROOT = Path(__file__).parents[1]
CODE_BLOCKS = {
    page.name: blocks
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if (blocks := re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))
}


@pytest.mark.parametrize(
    "page",
    [pytest.param(p, marks=[pytest.mark.thorough] * (p != "README.md")) for p in CODE_BLOCKS],
)
def test_documentation_examples_run(page):
    """The code blocks contain their own assertions."""
    exec("\n".join(CODE_BLOCKS[page]), {"ig": ig, "jax": jax, "jnp": jnp, "np": np, "optax": optax})


def test_demo_prints_fit_and_reduces_loss(capsys):
    runpy.run_path(str(ROOT / "infogeo_jax" / "__main__.py"), run_name="__main__")
    output = capsys.readouterr().out
    assert "theta = (0.0660, 0.8434)" in output
    losses = [float(loss) for loss in re.findall(r"loss (\S+) +mean 6.00000", output)]
    assert len(losses) == 5
    assert losses[-1] < losses[0] - 0.5
