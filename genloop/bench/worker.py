"""Runs one backend in a process of its own, so that its start, memory and threads are measured alone.

    python -m genloop.bench.worker MODULE:CLASS SETTINGS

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
    os.dup2(2, 1)  # what a runtime prints goes to stderr, and not between the answers
    module, name = sys.argv[1].split(":")
    try:
        backend_class = getattr(importlib.import_module(module), name)
        backend = backend_class(**json.loads(sys.argv[2]))
        for line in sys.stdin:
            workload, *arguments = json.loads(line)
            function = getattr(workloads, workload, None) or getattr(backend_class, workload)
            print(json.dumps({"result": function(backend, *arguments)}), file=answers)
    except GenloopError as error:
        print(json.dumps({"error": str(error)}), file=answers)
    except KeyboardInterrupt:
        pass


if __name__ == "__main__":
    main()
