"""Messages between neighbours, and the transports that carry them."""
