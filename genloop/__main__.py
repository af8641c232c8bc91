import sys

from genloop.cli.main import main

sys.exit(main())
