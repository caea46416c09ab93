"""The checks and measurements of the CUDA back end that need a GPU. `scripts/check-gpu` runs them."""
