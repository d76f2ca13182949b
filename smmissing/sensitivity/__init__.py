"""What happens if the data are not missing at random."""
