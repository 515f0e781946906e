"""The ways in which the driver gets the input of a call back."""
