"""What each load on a GPU must pass. It decides which graph runs, so it lies with the devices."""
