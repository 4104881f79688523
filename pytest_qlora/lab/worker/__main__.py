import os
import sys
from pathlib import Path

from pytest_qlora.lab.worker.serve import serve

# Everything is on disk by now, and tearing down a CUDA process politely takes seconds.
os._exit(serve(Path(sys.argv[1])))
