"""One package for each wire protocol. They only translate."""
