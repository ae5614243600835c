"""Fitting, reading, tuning and planning beside their peers, in one run."""

import bench_fit
import bench_generators
import bench_plan
import bench_read
import bench_read_csv
import bench_tune
from setting import run

if __name__ == "__main__":
    modules = (bench_fit, bench_read, bench_read_csv, bench_tune, bench_plan, bench_generators)
    run([part for module in modules for part in module.PARTS], __doc__)
