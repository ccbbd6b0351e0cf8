"""What `draftline.load` gives a program."""
