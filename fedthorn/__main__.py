import os
import sys
from pathlib import Path

# `python -m` searches the current folder first, where a stray torch.py would replace the library.
if not sys.flags.safe_path and sys.path[0] == str(Path.cwd()):
    here = sys.path.pop(0)
    if Path(here) == Path(__file__).parent.parent and here not in sys.path:
        # This checkout is not installed, and the processes that we start must find it too.
        os.environ["PYTHONPATH"] = os.pathsep.join([here, os.environ.get("PYTHONPATH", "")])

from fedthorn.cli.main import main

main()
