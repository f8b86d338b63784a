import sys

from mmtlab.cli import main

sys.exit(main())
