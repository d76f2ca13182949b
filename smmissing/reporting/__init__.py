"""Tables and write-ups for a paper."""
