import sys

from torch_disc.cli import main

sys.exit(main())
