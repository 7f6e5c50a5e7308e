"""`prism bench`"""

from dataclasses import asdict
from statistics import median
from typing import Annotated, Any

from typer import BadParameter, Option

from prism.cli.loading import THREADS_HELP, Loader
from prism.cli.output import AsJson, write, write_json, write_table
from prism.cli.progress import StageDisplay
from prism.cli.speed import Test, measure, profile_ops


def bench(
    loader: Loader,
    prompts: Annotated[
        list[str], Option("-p", "--n-prompt", metavar="N,...", help="Prompt tokens; 0 is no test.")
    ] = ["512"],  # noqa: B006
    decodes: Annotated[
        list[str], Option("-n", "--n-gen", metavar="N,...", help="Generated tokens; 0 is no test.")
    ] = ["128"],  # noqa: B006
    depths: Annotated[
        list[str], Option("-d", "--n-depth", metavar="N,...", help="Tokens already in the context.")
    ] = ["0"],  # noqa: B006
    threads: Annotated[
        list[str] | None, Option("-t", "--threads", metavar="N,...", help=THREADS_HELP)
    ] = None,
    repetitions: Annotated[int, Option("-r", "--repetitions", min=1, help="Timed runs.")] = 5,
    profile: Annotated[bool, Option("--profile", help="Also give the time in each op.")] = False,
    as_json: AsJson = False,
) -> None:
    """Measure the speed of prompts and of decoding."""
    lengths = {"prompt": _counts(prompts, "-p"), "decode": _counts(decodes, "-n")}
    tests = [
        Test(kind, tokens, depth)
        for depth in _counts(depths, "-d")
        for kind in lengths
        for tokens in lengths[kind]
        if tokens
    ]
    if not tests:
        raise BadParameter("there is nothing to measure when both -p and -n are 0")
    thread_counts = _counts(threads, "-t") if threads else [None]
    reports = [_report(loader, count, tests, repetitions, profile) for count in thread_counts]
    if as_json:
        write_json(reports if len(reports) > 1 else reports[0])
        return
    rows = [_row(report, result) for report in reports for result in report["results"]]
    write_table(rows, "ISA", ">Threads", "Test", ">Tokens", ">Depth", ">Tokens/s", ">Range")
    for report in reports if profile else ():
        _write_profiles(report)


def _report(
    loader: Loader, threads: int | None, tests: list[Test], repetitions: int, profile: bool
) -> dict[str, Any]:
    context, results = max(test.context for test in tests), []
    with loader.load(threads, context) as model, StageDisplay() as progress:
        for test in tests:
            samples = measure(model, test, repetitions, progress)
            results.append(
                {**test._asdict(), "tokens_per_second": samples, "median": median(samples)}
            )
            if profile:
                results[-1]["ops"] = profile_ops(model, test)
        report: dict[str, Any] = {"model": loader.name, "isa": model.isa, "threads": model.threads}
        if profile:
            report["limits"] = asdict(model.machine_limits())
    return {**report, "results": results}


def _write_profiles(report: dict[str, Any]) -> None:
    bandwidth, peak = (
        report["limits"]["bytes_per_second"],
        report["limits"]["operations_per_second"],
    )

    def rate(amount: int, seconds: float, limit: float) -> str:
        return f"{amount / seconds / 1e9:.0f} ({amount / seconds / limit:.0%})" if amount else ""

    for result in report["results"]:
        total = sum(op["seconds"] for op in result["ops"])
        rows = [
            (
                op["name"],
                f"{1000 * op['seconds']:.1f}",
                f"{op['seconds'] / total:.1%}",
                rate(op["nbytes"], op["seconds"], bandwidth),
                rate(op["operations"], op["seconds"], peak),
            )
            for op in result["ops"]
        ]
        write("\n{test} of {tokens} tokens at depth {depth}\n".format(**result))
        rates = f">GB/s (of {bandwidth / 1e9:.0f})", f">GOP/s (of {peak / 1e9:.0f})"
        write_table(rows, "Op", ">ms", ">Share", *rates)


def _row(report: dict[str, Any], result: dict[str, Any]) -> list[object]:
    samples = result["tokens_per_second"]
    speed = f"{result['median']:.1f}", f"{min(samples):.1f} to {max(samples):.1f}"
    return [report["isa"], report["threads"], *(result[key] for key in Test._fields), *speed]


def _counts(lists: list[str], option: str) -> list[int]:
    items = [item.strip() for text in lists for item in text.split(",")]
    if not all(map(str.isdecimal, items)):
        message = f"{','.join(lists)!r} is not a list of whole numbers, such as 128,512"
        raise BadParameter(message, param_hint=repr(option))
    return [int(item) for item in items]
