"""Read a report's page as text, or lay it out in a browser."""

import html
import html.parser
import json
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

BROWSER = shutil.which("chromium") or shutil.which("google-chrome")
QUIET_BROWSER = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
# The page runs no script, so one around it does the measuring.
MEASURE = """
<iframe style="width: {width}px; height: 800px; border: 0" srcdoc="{page}"></iframe>
<script>
window.onload = () => {{
  const page = document.querySelector("iframe").contentDocument;
  page.querySelectorAll("details").forEach(details => details.open = true);
  const all = selector => [...page.querySelectorAll(selector)];
  const width = element => element.getBoundingClientRect().width;
  const lines = element => {{
    const range = page.createRange();
    range.selectNodeContents(element);
    return new Set([...range.getClientRects()].map(box => Math.round(box.top))).size;
  }};
  document.body.textContent = JSON.stringify({{
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    tracks: all(".bar svg").map(width),
    bars: all(".bar .length").map(width),
    fates: all(".fate").filter(fate => fate.textContent).map(width),
    broken: all("td.short, .size, .whole").filter(cell => lines(cell) > 1).map(cell => cell.textContent),
  }});
}};
</script>
"""


class Page(html.parser.HTMLParser):
    """`text` is all of the body's, and `shown` leaves out what is folded away."""

    def __init__(self, path):
        super().__init__()
        self.tags = set()
        self._texts = []
        self._folds = []
        body = Path(path).read_text().partition("<body>")[2]
        self.feed(re.sub(r'<span class="whole">(.*?)</span>', r"\1", body))
        self.text = " ".join(text for text, _ in self._texts)
        self.shown = " ".join(text for text, is_folded in self._texts if not is_folded)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if tag == "details":
            self._folds.append("open" not in dict(attributes))

    def handle_endtag(self, tag):
        if tag == "details":
            self._folds.pop()

    def handle_data(self, data):
        if data.strip():
            self._texts.append((" ".join(data.split()), any(self._folds)))


def markdown_text(path):
    return re.sub(r"\\(.)", r"\1", Path(path).read_text())


def measured(path, width):
    with tempfile.TemporaryDirectory() as folder:
        frame = Path(folder, "frame.html")
        frame.write_text(MEASURE.format(width=width, page=html.escape(Path(path).read_text())))
        command = [BROWSER, *QUIET_BROWSER, f"--user-data-dir={folder}/profile", "--dump-dom", frame.as_uri()]
        if hasattr(os, "geteuid") and os.geteuid() == 0:
            command.append("--no-sandbox")
        dump = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    return json.loads(html.unescape(re.search(r"<body>(.*)</body>", dump, re.DOTALL)[1]))
