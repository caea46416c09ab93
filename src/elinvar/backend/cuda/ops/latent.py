"""The rows of latent attention."""
