"""Execs one program under a new path in a loop, from when /tmp/go exists until /tmp/stop does.

The size of /tmp/count is the exec count. The file is renamed to /tmp/total after the loop.
"""

import os
import shutil
import time

while not os.path.exists("/tmp/go"):
    time.sleep(0.1)

path = shutil.copy("/usr/bin/true", "/tmp/program")
with open("/tmp/count", "wb", buffering=0) as count_file:
    while not os.path.exists("/tmp/stop"):
        previous_path, path = path, f"/tmp/{count_file.tell():0200}"
        os.rename(previous_path, path)
        try:
            os.waitpid(os.posix_spawn(path, [path], {}), 0)
        except PermissionError:
            pass
        count_file.write(b".")
os.rename("/tmp/count", "/tmp/total")
time.sleep(3600)
