"""Networks are written once, against a graph that either builds MIL or measures in numpy."""
