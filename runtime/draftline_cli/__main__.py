import sys

from draftline_cli.main import main

sys.exit(main())
