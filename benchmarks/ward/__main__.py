"""The entry of `python benchmarks/ward`."""

import os
import sys
from pathlib import Path

if __name__ == "__main__":
    # This must come before torch is imported.
    os.environ["OMP_NUM_THREADS"] = "1"
    # Every cell loads its pretrained model anew, and would print a report on that.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    # Python puts this folder on the path. The package is found from the one above it.
    sys.path[0] = str(Path(__file__).resolve().parents[1])
    from ward.command import main

    sys.exit(main())
