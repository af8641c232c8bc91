"""Runs one runtime in a process of its own, so that its start, memory and threads are measured alone.

    python -m genloop.bench.worker MODULE:RUNNER SETTINGS

It answers each JSON line `[workload, arguments...]` with one JSON line.
"""

import importlib
import json
import os
import sys

from genloop.bench import workloads
from genloop.errors import GenloopError


def main() -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # runtimes print things
    module, name = sys.argv[1].split(":")
    try:
        runner = getattr(importlib.import_module(module), name)(**json.loads(sys.argv[2]))
        for line in sys.stdin:
            workload, *arguments = json.loads(line)
            function = getattr(workloads, workload, None) or getattr(type(runner), workload)
            print(json.dumps({"result": function(runner, *arguments)}), file=answers)
    except GenloopError as error:
        print(json.dumps({"error": str(error)}), file=answers)
    except KeyboardInterrupt:
        pass


if __name__ == "__main__":
    main()
