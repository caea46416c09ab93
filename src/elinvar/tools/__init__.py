"""The work behind the commands that are not servers."""
