"""onnxruntime-web in WebAssembly, as a browser runs it. Its process is node, with the script beside this file."""

import shutil
import subprocess
from pathlib import Path

from freezecli.runtimes.further import FurtherRuntime

SCRIPT = Path(__file__).with_suffix(".cjs")


class OnnxRuntimeWeb(FurtherRuntime):
    install = "npm install onnxruntime-web    # in this folder or one above it; needs node"
    reads_functions = True

    def is_installed(self) -> bool:
        if shutil.which("node") is None:
            return False
        return subprocess.run(["node", SCRIPT, "--find"], capture_output=True, check=False).returncode == 0

    def command(self, name: str) -> list[str]:
        return ["node", str(SCRIPT)]
