import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from engines import assert_close
from harness import WEBGPU
from onnx_models.exports import C, Model, assert_runs_alike, exported, feed_of
from whole_codecs import DECODERS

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


def test_the_readmes_sketch_runs(tmp_path, monkeypatch):
    """It leaves the models and the data to the reader."""
    (code,) = re.findall(r"```py\n(.*?)```", PAGES[0].read_text(encoding="utf-8"), re.DOTALL)
    decode, draw = DECODERS["mimi"].build(), DECODERS["mimi"].draw
    (codes,), (other_codes,), latents = draw(1, 20), draw(2, 31), torch.randn(1, C, 50)
    monkeypatch.chdir(tmp_path)
    Path("voice.onnx").write_bytes(voice := exported(Model(), latents))
    names = {"codec": SimpleNamespace(decode=decode), "codes": codes, "other_codes": other_codes}
    names |= {"frames": codes[..., :2], "index": [7], "is_new": [True], "voice": SimpleNamespace()}
    exec(code, names)
    with torch.no_grad():
        assert_close(names["decode"](other_codes).audio_values, decode(other_codes).audio_values, "fp32")
        assert_close(names["audio"][..., : names["samples"][0]], decode(codes[..., :2]).audio_values, "fp32")
    assert_runs_alike(names["voice"].session, voice, feed_of(latents))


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
