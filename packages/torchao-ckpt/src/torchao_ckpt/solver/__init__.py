"""The best weights for a budget: sensitivities, a grid for each part, then rounding."""
