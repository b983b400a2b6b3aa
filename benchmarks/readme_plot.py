"""Draws the README's roofline from the shipped H100 tables, as `tilefit report` does.

python benchmarks/readme_plot.py > docs/roofline.svg
"""

from autotune.cli.options import tuned_operations
from autotune.paths import SHIPPED_RESULTS
from autotune.report.plots import roofs
from autotune.report.roofline import roofline
from autotune.tables.store import Results

if __name__ == "__main__":
    results = Results(SHIPPED_RESULTS)
    tables = [(op, table.rows) for op in tuned_operations(None) for table in results.tables(op, ["h100-sxm"]).values()]
    print(roofs(roofline(tables)), end="")
