"""DINO-Foresight: a transformer that predicts the principal components of the next frame's DINOv2 features."""
