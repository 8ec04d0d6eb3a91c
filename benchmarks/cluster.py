"""`scan` on two one-thread workers against one: python benchmarks/cluster.py SMALL LARGE [ROUNDS]

LARGE has ten times the flows of SMALL, as from `enlarge.py flows` with `--times` 10 and 1.
The workers are up beforehand, as a cluster's are. It needs two idle cores.
"""

import logging
import os
import sys

import dask
from distributed import Client, LocalCluster
from timing import STOUTFLOW, goal, race, run

ENVIRONMENT = {
    **dict.fromkeys(("POLARS_MAX_THREADS", "NUMBA_NUM_THREADS", "OMP_NUM_THREADS"), "1"),
    "_RJEM_MALLOC_CONF": "dirty_decay_ms:2000,muzzy_decay_ms:0,narenas:1",
}


def start(workers):
    return LocalCluster(
        n_workers=workers,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        memory_limit=0,
        silence_logs=logging.ERROR,
        env=ENVIRONMENT,
    )


def polars_threads():
    import polars

    return polars.thread_pool_size()


def cpu_seconds(client):
    """Spent so far by the workers, by the scheduler, and by the scans that have ended."""
    here, workers = os.times(), client.run(os.times).values()
    return {
        "workers": sum(times.user + times.system for times in workers),
        "scheduler": here.user + here.system,
        "client": here.children_user + here.children_system,
    }


def main(small_log, log, rounds=3):
    # Not at the top, where workers would load Polars before their thread count is set.
    from stoutflow.execution.cluster import LOCAL_SETTINGS

    with dask.config.set(LOCAL_SETTINGS), start(1) as one, start(2) as two:
        commands = {}
        for name, cluster in {"one worker": one, "two workers": two}.items():
            commands[name] = [*STOUTFLOW, "scan", log, "--cluster", cluster.scheduler_address]
            with Client(cluster) as client:
                assert set(client.run(polars_threads).values()) == {1}
                before = cpu_seconds(client)
                large = run(commands[name])  # also warms the workers up
                spent = (
                    f"{who} {now - before[who]:.1f}" for who, now in cpu_seconds(client).items()
                )
                print(f"{name}, CPU seconds: {', '.join(spent)}")
        small = run([*STOUTFLOW, "scan", small_log, "--cluster", two.scheduler_address])
        print(f"client memory: {small.megabytes:.0f} MB and {large.megabytes:.0f} MB")
        goal("client memory for ten times the flows", large.megabytes / small.megabytes, 1.25)
        if rounds:
            costs = race({**commands, "no cluster": [*STOUTFLOW, "scan", log]}, rounds)
            ratio = costs["two workers"].seconds / costs["one worker"].seconds
            print(f"two workers are {1 / ratio:.2f} times as fast as one")
            goal("time of two workers / one", ratio, 1 / 1.6)


if __name__ == "__main__":
    main(*sys.argv[1:3], *map(int, sys.argv[3:]))
