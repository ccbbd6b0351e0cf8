"""`python -m draftline` is the command, which the library itself never imports."""

import runpy

runpy.run_module("draftline_cli", run_name="__main__")
