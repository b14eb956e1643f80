"""``python -m bayesmf``."""

import sys

from bayesmf.cli import main

sys.exit(main())
