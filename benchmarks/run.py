"""Fitting, reading, tuning and planning beside their peers, in one run."""

import bench_fit
import bench_plan
import bench_read
import bench_tune
from setting import run

if __name__ == "__main__":
    run((*bench_fit.PARTS, *bench_read.PARTS, *bench_tune.PARTS, *bench_plan.PARTS), __doc__)
