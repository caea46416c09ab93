"""Sets up the engines that Elinvar is compared with."""
