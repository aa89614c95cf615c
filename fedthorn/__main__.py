import sys
from pathlib import Path

# `python -m` searches the current folder first, where a stray torch.py would replace the library.
if not sys.flags.safe_path and sys.path[0] == str(Path.cwd()):
    del sys.path[0]

from fedthorn.cli.main import main

main()
