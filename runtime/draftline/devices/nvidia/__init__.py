"""What the `tensorrt` and `cuda` devices share. Importing it needs neither of their libraries."""
