"""worker.py send|receive FILE: hand steps to a process that lacks their module, as Ray, Dask and joblib do."""

import json
import sys
from pathlib import Path

import cloudpickle

import perfkit

action, file = sys.argv[1], Path(sys.argv[2])
results = {}
if action == "send":
    RATE = 3

    @perfkit.compile
    def decorated(x):
        return RATE * x

    @perfkit.ejit
    def squared(x):
        return x * x

    @perfkit.compile(remat="none", hyperparams={"power": [2, 3]}, donate="all")
    def with_options(x, power=2):
        return (x + 1) ** power

    class Scaler:
        rate = 5

        @perfkit.compile
        def scale(self, x):
            return x * self.rate

    steps = {"decorated": decorated, "ejit": squared, "options": with_options, "method": Scaler().scale}
    for step in steps.values():
        step(1.0)
    file.write_bytes(cloudpickle.dumps(steps))
else:
    results = {name: float(step(2.0)) for name, step in cloudpickle.loads(file.read_bytes()).items()}
print(json.dumps({"results": results}))
