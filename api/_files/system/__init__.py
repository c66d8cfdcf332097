"""Every call of the files layer that differs between systems. posix.py says what each is for."""

import sys

if sys.platform == "win32":
    from tensorway._files.system.windows import *  # noqa: F403
else:
    from tensorway._files.system.posix import *  # noqa: F403
