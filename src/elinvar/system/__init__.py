"""All that Elinvar asks of Linux, with a portable path for other POSIX systems, such as macOS.

No other module may assume Linux. `ELINVAR_PORTABLE=1` takes the portable path on Linux too, in this
process and in those that it starts. No answer depends on the path.
"""

import os
import sys

from elinvar.system.records import Node as Node

if sys.platform == "linux" and os.environ.get("ELINVAR_PORTABLE") != "1":
    from elinvar.system import linux as _path
else:
    from elinvar.system import portable as _path  # type: ignore[no-redef]

CAN_LIMIT_MEMORY = _path.CAN_LIMIT_MEMORY
MAX_DESCRIPTORS = _path.MAX_DESCRIPTORS
SOCKET_FOLDER = _path.SOCKET_FOLDER
usable_cores = _path.usable_cores
numa_nodes = _path.numa_nodes
running_on = _path.running_on
available_memory = _path.available_memory
prefer_huge_pages = _path.prefer_huge_pages
limit_memory = _path.limit_memory
oom_kills = _path.oom_kills
open_shared_memory = _path.open_shared_memory
sync_to_disk = _path.sync_to_disk
socket_pair = _path.socket_pair
drop_when_unread = _path.drop_when_unread
private_address = _path.private_address
private_client = _path.private_client
