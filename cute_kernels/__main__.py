"""`python -m cute_kernels demo | bench | chart | doctor`."""

import argparse

from cute_kernels import demo, doctor
from cute_kernels.bench import command as bench
from cute_kernels.bench import results


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m cute_kernels")
    commands = parser.add_subparsers(required=True)
    commands.add_parser("demo", help="run and check one product").set_defaults(run=lambda _: demo.run())
    bench_parser = commands.add_parser("bench", help="time the kernels beside their peers")
    bench.add_arguments(bench_parser)
    bench_parser.set_defaults(run=bench.run)
    chart_parser = commands.add_parser("chart", help="draw the output of `bench --json`")
    results.add_arguments(chart_parser)
    chart_parser.set_defaults(run=results.run)
    doctor_parser = commands.add_parser("doctor", help="report the setting and check each op, for a bug report")
    doctor.add_arguments(doctor_parser)
    doctor_parser.set_defaults(run=doctor.run)
    options = parser.parse_args()
    options.run(options)


if __name__ == "__main__":
    main()
