"""`draftline check`, and the report of `doctor --gpu-test`."""
