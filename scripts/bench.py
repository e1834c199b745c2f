"""Run freezecli and torch's own tools side by side, check that both results are right, and print the ratios.

The `published` and `int4` sections download their models, and the others build theirs. It exits 1 if a figure misses
its target. docs/performance.md has the method.
"""

import argparse
import os
import platform
import sys
import tempfile
from importlib import metadata
from pathlib import Path

from benchmarks import growth, int4, onnx_files, published, sections

SECTIONS = {
    each.__name__: each
    for each in (
        sections.startup,
        published.published,
        sections.export,
        growth.growth,
        growth.traced,
        sections.memory,
        sections.models,
        onnx_files.onnx,
        int4.int4,
    )
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="|".join(SECTIONS), help="all by default; on a GPU, models")
    parser.add_argument("--device", default="cpu", help="cpu or cuda[:N], for the models section")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep the models here, and use them again")
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(SECTIONS):
        parser.error(f"no such section: {min(unknown)}")
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in ("torch", "transformers"))
    print(f"{platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}, {versions}")
    missed = 0
    with tempfile.TemporaryDirectory() as scratch:
        folder = (arguments.keep or Path(scratch)).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        for name in arguments.sections or (list(SECTIONS) if arguments.device == "cpu" else ["models"]):
            print(f"\n{name}", flush=True)
            for row in SECTIONS[name](folder, arguments.device):
                limit = f"at least {row.least:g}" if row.least else f"at most {row.most:.3g}" if row.most else ""
                verdict = f"{'ok' if row.is_met else 'MISSED'}: {limit}" if limit else ""
                print(f"  {row.what:34}{f'{row.figure:.2f}{row.unit}':>9}  {verdict:22}{row.measured}", flush=True)
                missed += not row.is_met
    return int(missed > 0)


if __name__ == "__main__":
    sys.exit(main())
