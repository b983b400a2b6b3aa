"""Opens a page in Chromium, with no network, and asks it a question in JavaScript."""

import html
import json
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
NEEDS_CHROMIUM = pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH")
FLAGS = [
    "--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking",
    "--disable-component-update", "--disable-sync", "--host-resolver-rules=MAP * ~NOTFOUND",
    "--allow-file-access-from-files", "--dump-dom", *["--no-sandbox"] * (os.geteuid() == 0),
]  # fmt: skip
# The page allows no script, so the question comes from a frame around it.
FRAME = """<pre></pre><script>
function ask(frame) {{
  const answers = [{widths}].map(width => {{
    frame.width = width;
    const page = frame.contentDocument, all = selector => [...page.querySelectorAll(selector)];
    return {question};
  }});
  document.querySelector("pre").textContent = JSON.stringify(answers);
}}
</script><iframe src="{page}" height="800" onload="ask(this)"></iframe>"""


def ask(page, question, widths=(1280,)):
    """One answer for each width of the window. `question` can use `page`, and `all` to select its elements."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        frame = Path(folder, "frame.html")
        frame.write_text(FRAME.format(page=page.as_uri(), question=question, widths=", ".join(map(str, widths))))
        command = [CHROMIUM, *FLAGS, f"--user-data-dir={folder}/profile", frame.as_uri()]
        shown = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    return json.loads(html.unescape(re.search("<pre>(.*?)</pre>", shown, re.S)[1]))
