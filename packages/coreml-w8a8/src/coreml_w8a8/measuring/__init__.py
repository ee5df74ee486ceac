"""Running a package on data: ranges, sensitivities and fidelity."""
