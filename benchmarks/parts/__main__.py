"""The process of one part: `python -m parts module:function ROW_FILE REPORT_FILE`."""

import faulthandler
import json
import pkgutil
import resource
import signal
import sys
from pathlib import Path

from parts.row import Row, Skip


def main(function: str, row_file: str, report_file: str) -> None:
    # A crash or a hang then leaves its Python stack in the output. Dumping a core would take the other parts' time.
    faulthandler.enable(all_threads=False)
    faulthandler.register(signal.SIGTERM, all_threads=False, chain=True)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

    row = Row(Path(row_file), json.loads(Path(report_file).read_text()))
    try:
        pkgutil.resolve_name(function)(row)
    except Skip as skip:
        row.finish(skipped=str(skip))
    except Exception as error:
        first_line = str(error).strip().partition("\n")[0]
        row.finish(error=f"{type(error).__name__}: {first_line[:300]}")
        raise
    else:
        row.finish()


main(*sys.argv[1:])
