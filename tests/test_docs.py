import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from harness import WEBGPU

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SNIPPETS = [
    pytest.param(code, id=f"{page.name}-{index}")
    for page in PAGES
    for index, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL))
]


@pytest.mark.parametrize("code", SNIPPETS)
def test_snippets_run(code):
    if "webgpu" in code:
        WEBGPU.or_skip()
    exec(code, {})


def test_the_readmes_sketch_runs():
    """It leaves the model and the data to the reader."""
    (code,) = re.findall(r"```py\n(.*?)```", PAGES[0].read_text(encoding="utf-8"), re.DOTALL)
    model, latents, played = SimpleNamespace(decoder=torch.nn.ConvTranspose1d(8, 1, 4, 2)), torch.randn(1, 8, 50), []
    names = {"model": model, "example": latents, "latents": latents, "chunks": latents.split(7, -1)}
    exec(code, names | {"play": played.append, "batch": latents[..., :2], "index": [0], "is_new": [True]})
    torch.testing.assert_close(torch.cat(played, -1), model.decoder(latents))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []


def anchors(page):
    """As GitHub makes them from the headings."""
    prose = re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    return {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in re.findall(r"(?m)^#+ (.*)", prose)}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_anchors_name_a_heading(page):
    links = re.findall(r"\]\((?!http)([^)#]*)#([^)]+)\)", page.read_text(encoding="utf-8"))
    assert [(file, name) for file, name in links if name not in anchors(page.parent / (file or page.name))] == []
