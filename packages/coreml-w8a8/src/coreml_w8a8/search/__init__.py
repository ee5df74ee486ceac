"""Choosing each site's grid, and the sites to leave in float16."""
