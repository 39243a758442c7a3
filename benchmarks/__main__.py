"""`python -m benchmarks [CASE[:small|:large]]...` prints a Markdown table. Each row runs in a separate process."""

import compileall
import importlib
import json
import os
import pkgutil
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.harness import CASES, run_case

for module in pkgutil.iter_modules([str(Path(__file__).parent)]):
    if module.name.startswith("bench_"):
        importlib.import_module(f"benchmarks.{module.name}")


def print_row_json(name, size):
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["WMEVAL_CACHE"] = f"{scratch}/cache"
        print(json.dumps(run_case(CASES[name](size == "large", Path(scratch)))))


def print_table(selections):
    for package in ("wmeval_sdk", "plugins", "adapters"):  # as pip does when it installs them, and did for the peers
        compileall.compile_dir(Path(__file__).parents[1] / package, quiet=1)
    print("| Case | Input | wmeval | Peak MB | Peer | Peer's time | Ratio | Target |\n" + "|---" * 8 + "|")
    has_failed = False
    for name, _, size in (selection.partition(":") for selection in selections):
        if name not in CASES:
            sys.exit(f"No case {name}. Choose from: {', '.join(CASES)}")
        for row_size in [size] if size else ["small", "large"]:
            process = subprocess.run(
                [sys.executable, "-m", "benchmarks", "--row", name, row_size], stdout=subprocess.PIPE
            )
            if process.returncode:
                has_failed = True
                print(f"| {name} | {row_size} | failed | | | | | |", flush=True)
                continue
            row = json.loads(process.stdout.splitlines()[-1])
            peer_cells = "| | "
            if "peer" in row:
                peer_cells = (
                    f"{row['peer']} | {row['peer_seconds']:.3g} s | {row['peer_seconds'] / row['seconds']:.1f}x"
                )
            wmeval_cells = f"{row['seconds']:.3g} s | {row['peak_mb']:.0f}"
            wmeval_cells += f" (rows {row['rows_mb']:.1f})" if "rows_mb" in row else ""
            print(f"| {name} | {row['input']} | {wmeval_cells} | {peer_cells} | {row['target']} |", flush=True)
    sys.exit(has_failed)


if sys.argv[1:2] == ["--row"]:
    print_row_json(*sys.argv[2:])
else:
    print_table(sys.argv[1:] or CASES)
