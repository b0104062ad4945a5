"""Run the command line as a module, as in `torchrun -m fastai_ext train`."""

import sys

from fastai_ext.cli import main

if __name__ == "__main__":
    sys.exit(main())
