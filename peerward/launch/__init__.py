"""Ways to start nodes: simulated, as local processes, under torchrun or at a site."""
