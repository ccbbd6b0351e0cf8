"""Each protocol turns its request into one `Ask`, and the answers into its own objects."""
