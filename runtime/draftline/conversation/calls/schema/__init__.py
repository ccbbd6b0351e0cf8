"""A tool's schema, taken apart so that each form of call can spell it in its own way."""
