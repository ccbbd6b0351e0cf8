"""Each architecture and head, described once for every device."""
