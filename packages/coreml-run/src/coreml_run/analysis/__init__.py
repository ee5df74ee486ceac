"""What a graph or a run shows: divergence, hazards and the int8 share."""
