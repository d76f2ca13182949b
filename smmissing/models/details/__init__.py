"""What the results of particular models add to those of their method."""
