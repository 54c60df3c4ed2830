"""The `tilework` command. Results go to stdout; progress and errors go to stderr."""

import errno
import io
import sys

from tilework.errors import TileworkError

_INTERRUPTED = 130


def main() -> None:
    # Windows would give a pipe a code page that lacks most scripts.
    encoding = "utf-8" if sys.platform == "win32" else None
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A model may write any character, whatever the terminal's encoding.
        sys.stdout.reconfigure(encoding=encoding, errors="replace")
    if isinstance(sys.stdin, io.TextIOWrapper):
        # As with arguments, bytes that are not text are refused where the text is used.
        sys.stdin.reconfigure(encoding=encoding, errors="surrogateescape")
    try:
        # Imported here so that Ctrl-C is quiet during the imports too.
        from tilework.cli.app import app

        app(prog_name="tilework")
    except TileworkError as error:
        sys.exit(f"Error: {error}")
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        sys.exit(f"Error: Cannot write the output: {error.strerror}. Free some space.")
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)
