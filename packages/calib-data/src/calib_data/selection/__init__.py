"""Which records enter the sample."""
