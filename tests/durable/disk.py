"""A file system that is small enough to fill."""

import contextlib
import errno
import subprocess

from harness import program


class Disk:
    def __init__(self, path):
        self.path = path

    def fill(self):
        with (self.path / "filler").open("ab", buffering=0) as filler:
            try:
                while True:
                    filler.write(bytes(65536))
            except OSError as error:
                assert error.errno == errno.ENOSPC

    def free(self):
        (self.path / "filler").unlink(missing_ok=True)


@contextlib.contextmanager
def small_disk(path):
    path.mkdir()
    subprocess.run([program("mount"), "-t", "tmpfs", "-o", "size=8m", "tmpfs", path], check=True)
    try:
        yield Disk(path)
    finally:
        # Lazily, as a sidecar still has its store open.
        subprocess.run([program("umount"), "--lazy", path], check=True)
