"""Arrays in, arrays out, for censored times to an event."""
