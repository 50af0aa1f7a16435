"""Print the tables of docs/speed.md. Arguments name other tables, or a selection."""

import os
import sys

# These must be settled before NumPy loads. The two OpenBLAS settings would slow the NumPy loop.
os.environ |= dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
for variable in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
    os.environ.pop(variable, None)


def main() -> None:
    import interfaces
    import peers
    import processes
    import scaling
    import suite
    from tables import print_tables

    tables = [peers.measure_peers, peers.measure_torch_models, suite.measure_relative_rates]
    tables += [scaling.measure_tenfold, scaling.measure_two_threads, processes.measure_processes]
    optional = [peers.measure_other_shapes, processes.measure_first_run]
    optional += [interfaces.measure_ids, interfaces.measure_features, interfaces.measure_decisions]
    print_tables(tables, sys.argv[1:], optional)


if __name__ == "__main__":
    main()
