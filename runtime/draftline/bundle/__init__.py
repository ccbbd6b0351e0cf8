"""A bundle's files, and what the exporter and the runtime agree on about them."""
