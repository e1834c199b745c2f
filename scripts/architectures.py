"""Export a tiny model of each generating architecture of transformers, and judge the files by generating.

Results are kept, and an architecture that was right is not tried again. It exits 1 if one is wrong.
"""

import argparse
import fnmatch
import gc
import json
import sys
import tempfile
import warnings
from pathlib import Path

import onnxruntime
import torch
import transformers
from sweep import page
from sweep.trial import CAUSAL, Architecture, Outcome, Verdict, architectures, try_apart, try_here

ROOT = Path(__file__).parent.parent
WARM_UP = Architecture(CAUSAL, "mixtral", "MixtralForCausalLM")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help="globs for a model type or KIND/TYPE: 'causal/q*'")
    parser.add_argument("--again", action="store_true", help="also try those that were right")
    parser.add_argument("--only", action="append", choices=list(map(str, Verdict)), help="those with this verdict")
    parser.add_argument("--no-export", action="store_true", help="only see whether the tiny models generate")
    parser.add_argument("--seconds", type=int, default=90, help="the most CPU time for one architecture")
    parser.add_argument("--folder", type=Path, default=ROOT / "build" / "architectures", help="for results and logs")
    parser.add_argument("--page", type=Path, help="where to write the manual's page")
    return parser.parse_args()


def kept_outcome(folder: Path, architecture: Architecture) -> Outcome:
    path = folder / f"{architecture.key}.json"
    if not path.exists():
        return Outcome(Verdict.NOT_RUN)
    kept = json.loads(path.read_text())
    return Outcome(Verdict(kept["verdict"]), kept["detail"], kept["torch"])


def chosen(arguments: argparse.Namespace, folder: Path) -> list[Architecture]:
    by_key: dict[str, Architecture] = {}
    for architecture in architectures():
        names = (architecture.model_type, f"{architecture.kind}/{architecture.model_type}")
        verdict = kept_outcome(folder, architecture).verdict
        is_open = arguments.again or verdict is not Verdict.RIGHT
        if arguments.only:
            is_open = verdict in arguments.only
        if is_open and any(fnmatch.filter(names, pattern) for pattern in arguments.patterns):
            by_key.setdefault(architecture.key, architecture)
    return list(by_key.values())


def main() -> int:
    arguments = parse_arguments()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    onnxruntime.set_default_logger_severity(4)
    torch.set_num_threads(1)  # a fork inherits no threads
    folder = arguments.folder / transformers.__version__
    folder.mkdir(parents=True, exist_ok=True)
    pending = chosen(arguments, folder)
    if len(pending) > 1:
        # What a first job imports and builds is then there for all.
        with tempfile.TemporaryDirectory() as scratch:
            try_here(WARM_UP, Path(scratch), exports=not arguments.no_export)
        gc.freeze()
    for architecture in pending:
        outcome, seconds = try_apart(architecture, folder, arguments.seconds, exports=not arguments.no_export)
        kept = {
            "verdict": outcome.verdict,
            "detail": outcome.detail,
            "torch": outcome.torch_release,
            "seconds": round(seconds, 1),
        }
        (folder / f"{architecture.key}.json").write_text(json.dumps(kept))
        print(f"{outcome.verdict:13} {seconds:4.1f} s  {architecture.model_type}  {outcome.detail[:200]}", flush=True)
    outcomes = {architecture: kept_outcome(folder, architecture) for architecture in architectures()}
    print("\n".join(page.tallies(outcomes)))
    if arguments.page:
        arguments.page.write_text(page.page(outcomes))
    return int(any(outcome.verdict is Verdict.WRONG for outcome in outcomes.values()))


if __name__ == "__main__":
    sys.exit(main())
