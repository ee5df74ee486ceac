"""The layers through which tokens see each other."""
