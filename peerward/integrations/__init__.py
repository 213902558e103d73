"""Ways into training loops that users do not write themselves."""
