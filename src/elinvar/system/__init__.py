"""All that Elinvar asks of Linux, with a portable path for other POSIX systems, such as macOS.

No other module may assume Linux. `ELINVAR_PORTABLE=1` takes the portable path on Linux too, in this
process and in those that it starts. No answer depends on the path.
"""

import os
import sys

from elinvar.system.node import Node

if sys.platform == "linux" and os.environ.get("ELINVAR_PORTABLE") != "1":
    from elinvar.system import linux as _path
else:
    from elinvar.system import portable as _path  # type: ignore[no-redef]

available_memory = _path.available_memory
numa_nodes = _path.numa_nodes
prefer_huge_pages = _path.prefer_huge_pages
running_on = _path.running_on
usable_cores = _path.usable_cores

__all__ = ["Node", "available_memory", "numa_nodes", "prefer_huge_pages", "running_on", "usable_cores"]
