"""Run each fuzzer for a while on each database, from a seed that is new each time."""

import argparse
import faulthandler
import secrets
import sys
import tempfile
import time
import traceback
from contextlib import contextmanager

from tests.support import databases

from .app import fuzzed_app
from .fuzzers import FUZZERS, Target

_HANG_SECONDS = 60
_MAX_FAULTS = 5


@contextmanager
def empty_database(kind):
    if kind == "sqlite":
        with tempfile.TemporaryDirectory() as folder:
            yield f"sqlite:///{folder}/fuzz.sqlite"
    else:
        with getattr(databases, kind)() as server, server.database() as url:
            yield url


def fuzz(app, fuzzer, seed, seconds):
    """Give how the cases ended."""
    target, until = Target(app), time.monotonic() + seconds

    while target.outcomes["FAULT"] < _MAX_FAULTS:
        # The deadline can't report a hang in the code that keeps it.
        faulthandler.dump_traceback_later(_HANG_SECONDS, exit=True)

        try:
            target.run(fuzzer, [seed])
        except AssertionError:
            traceback.print_exc()
            target.outcomes["FAULT"] += 1

        seed += 1

        if time.monotonic() >= until:
            break

    faulthandler.cancel_dump_traceback_later()
    return target.outcomes


def main():
    fuzzers, kinds = {each.__name__: each for each in FUZZERS}, databases.KINDS
    parser = argparse.ArgumentParser("fuzz", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=fuzzers, default=list(fuzzers))
    parser.add_argument("--databases", nargs="+", choices=kinds, default=kinds)
    parser.add_argument("--seconds", type=float, default=20, help="0 runs one case")
    parser.add_argument("--seed", type=int, default=secrets.randbits(32))
    options = parser.parse_args()
    cases = faults = 0

    for kind in options.databases:
        with empty_database(kind) as url, fuzzed_app(url) as app:
            for name in options.only:
                outcomes = fuzz(app, fuzzers[name], options.seed, options.seconds)
                print(f"{kind:11}{name:14}{dict(outcomes.most_common())}", flush=True)
                cases += outcomes.total()
                faults += outcomes["FAULT"]

    print(f"{cases} cases from the seed {options.seed}: {faults} faults")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
