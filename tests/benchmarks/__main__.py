"""Print each table of docs/performance.md."""

import argparse
import platform
from importlib.metadata import version

from threadpoolctl import threadpool_limits

from . import breadth, comparison, models, real, scale, tipping

TABLES = {
    "peers": comparison.run,
    "models": models.run,
    "real": real.run,
    "populations": real.populations,
    "regressions": breadth.regressions,
    "calls": breadth.entry_points,
    "tipping": tipping.costs,
    "growth": scale.growth,
    "cores": scale.cores,
}
PACKAGES = ["numpy", "scipy", "pandas", "statsmodels", "delicatessen", "scikit-learn"]

parser = argparse.ArgumentParser(prog="python -m tests.benchmarks", description=__doc__)
parser.add_argument("--tables", nargs="+", choices=list(TABLES), default=list(TABLES))
parser.add_argument("--only", nargs="+", default=[""], help="parts of the names of the jobs or peers to run")
options = parser.parse_args()

print(f"Python {platform.python_version()},", ", ".join(f"{name} {version(name)}" for name in PACKAGES))
with threadpool_limits(1):
    for table in options.tables:
        print(f"\n{table}\n")
        for number, row in enumerate(TABLES[table](lambda name: any(part in name for part in options.only))):
            print(f"| {' | '.join(row)} |" + f"\n{'|---' * len(row)}|" * (number == 0), flush=True)
