"""NVIDIA's Cosmos video models: autoregressive in a worker process, and diffusion through diffusers."""
