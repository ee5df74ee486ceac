"""What a graph or a run shows: differences, hazards and the int8 share."""
