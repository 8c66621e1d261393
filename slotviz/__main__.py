import sys

from slotviz.cli import main

sys.exit(main())
