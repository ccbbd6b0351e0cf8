"""What the machine offers: cores, memory and files."""
