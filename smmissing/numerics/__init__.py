"""Array-only mathematics: families, the solver, the sandwich, quadrature and pooling."""
