import sys

if not sys.flags.safe_path:
    del sys.path[0]  # `python -m` adds the working directory, which may be a run directory from someone else

from bellmax.cli.app import main

main()
