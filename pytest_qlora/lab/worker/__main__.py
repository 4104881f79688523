"""The entry point of a worker that is not forked: `python -m pytest_qlora.lab.worker FOLDER`."""

import os
import sys
from pathlib import Path

from pytest_qlora.lab.worker.serve import serve

# All results are on disk by now, and a normal exit of a CUDA process takes seconds.
os._exit(serve(Path(sys.argv[1])))
