"""Dawn, the WGSL compiler of Chrome. It is stricter than wgpu's, for one about barriers that some threads skip."""

import json
import os
import shutil
import subprocess
import threading
from functools import cache
from pathlib import Path

FOLDER = Path(__file__).parent / "dawn"
_lock = threading.Lock()


def is_expected():
    """CI must have it. Elsewhere it is used once `npm install` has been run in its folder."""
    return bool(os.environ.get("CI") or (shutil.which("node") and (FOLDER / "node_modules").is_dir()))


@cache
def objection_to(source):
    with _lock:
        dawn = _process()
        print(json.dumps(source), file=dawn.stdin, flush=True)
        answer = dawn.stdout.readline()
    assert answer, f"Dawn did not start: run `npm install` in {FOLDER}"
    return json.loads(answer)


@cache
def _process():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    return subprocess.Popen(["node", FOLDER / "validate.js"], text=True, **pipes)
