"""What makes a bundle fit to publish: its model card, from its lineage, and its Swift."""
