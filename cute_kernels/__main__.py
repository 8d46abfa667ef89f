"""`python -m cute_kernels demo | bench | doctor`."""

import argparse

from cute_kernels import demo, doctor
from cute_kernels.bench import command as bench


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m cute_kernels")
    commands = parser.add_subparsers(required=True)
    commands.add_parser("demo", help="run and check one product").set_defaults(run=lambda _: demo.run())
    bench_parser = commands.add_parser("bench", help="time the kernels beside their peers")
    bench.add_arguments(bench_parser)
    bench_parser.set_defaults(run=bench.run)
    doctor_parser = commands.add_parser("doctor", help="report the setting and check each op, for a bug report")
    doctor.add_arguments(doctor_parser)
    doctor_parser.set_defaults(run=doctor.run)
    options = parser.parse_args()
    options.run(options)


if __name__ == "__main__":
    main()
