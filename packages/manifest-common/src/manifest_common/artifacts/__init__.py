"""A step's inputs and its output: finding, recording, writing and verifying them."""
