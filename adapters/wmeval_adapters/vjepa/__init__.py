"""V-JEPA 1 and 2: video encoders with predictors of the tubelets that follow a context."""
