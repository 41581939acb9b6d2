"""The `torchlens-nb` command. It imports torch only once there is work to do."""

import argparse
import dataclasses
import io
import json
import sys
import traceback
from collections.abc import Sequence
from contextlib import closing, redirect_stdout
from typing import get_args

from torchlens_nb.cli.outputs import check_outputs, say
from torchlens_nb.cli.progress import StepProgress, steps_to_open
from torchlens_nb.cli.run import run_script
from torchlens_nb.errors import NotScalarError, TorchLensError, UsageError
from torchlens_nb.export.options import ArrayPolicy, GraphPolicy, HtmlReportOptions, ReportRequest
from torchlens_nb.records.version import __version__

EXIT_STATUS = (
    "exit status: 0 written; 1 written, but the model failed or --check did; "
    "2 nothing could be written"
)
TARGET = (
    "a saved trace or run, or package.module:build or file.py:build, "
    "where build() returns (model, args) or (model, args, kwargs)"
)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        # A script's output, errors and Ctrl-C are its own.
        return run_script(arguments) if "script" in arguments else _write(arguments)
    except TorchLensError as error:
        say(f"torchlens-nb: error: {error}")
        return 2


def _write(arguments: argparse.Namespace) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A name or message that the terminal cannot encode must not cost the user the report.
        sys.stdout.reconfigure(errors="backslashreplace")
    arguments.steps = StepProgress()
    try:
        # With --json, whatever else would be printed, by the model too, goes to stderr.
        as_json = getattr(arguments, "json", False)
        with closing(arguments.steps), redirect_stdout(sys.stderr if as_json else sys.stdout):
            status: int = arguments.run(arguments)
        if as_json:
            print(json.dumps(arguments.facts, indent=2))
    except NotScalarError as error:
        say(
            "torchlens-nb: error: --backward needs a scalar output or one with .loss, and got "
            f"{error.got}; have the build function give the model its labels, or return a module "
            "that ends with the loss"
        )
        return 2
    except TorchLensError:
        raise
    except (Exception, SystemExit):
        # The user's build function, most likely. Status 1 would promise a report.
        traceback.print_exc()
        return 2
    except KeyboardInterrupt:
        return 130
    return status


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("torchlens-nb", description="See inside a PyTorch model.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    about = "run a training script unedited, and say what is wrong with it"
    run = commands.add_parser(
        "run",
        help=about,
        description=about,
        usage="%(prog)s [OPTIONS] (SCRIPT | -m MODULE) [ARGS...]",
        epilog="The exit status is that of the script, or 1 if that is 0 and --check fails.",
        # Otherwise an argument of the script could be refused as an ambiguous one of ours.
        allow_abbrev=False,
    )
    run.add_argument(
        "script", nargs=argparse.REMAINDER, metavar="SCRIPT", help="all after it goes to the script"
    )
    run.add_argument("-m", dest="is_module", action="store_true", help="run a module, as python -m")
    run.add_argument("--save", metavar="FILE", help="keep the run in this file, for tl.load")
    run.add_argument("-o", "--output", metavar="REPORT", help="write an HTML report at the end")

    about = "write one offline HTML file about a model or a saved result"
    report = commands.add_parser("report", help=about, description=about, epilog=EXIT_STATUS)
    report.set_defaults(run=_report)
    report.add_argument(
        "targets",
        nargs="+",
        metavar="TARGET",
        help=f"{TARGET}; several saved traces, or a path with {{rank}}, are the ranks of one run",
    )
    for flag, policy, text in (
        ("--arrays", ArrayPolicy, "thumbnails around a fault, of every non-finite op, or of none"),
        ("--graph", GraphPolicy, "modules as boxes, every op without boxes, or no graph"),
    ):
        choices = get_args(policy)
        report.add_argument(
            flag, choices=choices, default=choices[0], help=f"{text} (default: %(default)s)"
        )
    for field in dataclasses.fields(HtmlReportOptions):
        flag, text = f"--{field.name.replace('_', '-')}", field.metadata["help"]
        if field.type is bool:
            report.add_argument(flag, action="store_true", help=text)
        else:
            text += " (default: %(default)s)" if field.default else ""
            report.add_argument(flag, type=int, default=field.default, metavar="N", help=text)
    report.add_argument(
        "--backward", action="store_true", help="also record gradients of a scalar output or .loss"
    )
    report.add_argument(
        "--profile", action="store_true", help="measure time and memory, and keep no values"
    )
    report.add_argument("--save-trace", metavar="PATH", help="also save the trace, with values")

    about = "write one offline HTML file about what differs between two runs"
    compare = commands.add_parser("compare", help=about, description=about, epilog=EXIT_STATUS)
    compare.set_defaults(run=_compare)
    compare.add_argument("before", metavar="BEFORE", help=f"a snapshot, {TARGET}")
    compare.add_argument("after", metavar="AFTER", help="likewise")
    compare.add_argument("--rtol", type=float, help="relative tolerance (default: by dtype)")
    compare.add_argument("--atol", type=float, help="absolute tolerance (default: by dtype)")
    compare.add_argument(
        "--match",
        choices=("auto", "structure", "values"),
        default="auto",
        help="pair ops by their code or by what they computed (default: %(default)s)",
    )
    compare.add_argument(
        "--module",
        action="append",
        type=_module_hint,
        default=[],
        metavar="BEFORE=AFTER",
        help="modules that are partners, such as 'h.*=layers.*'; may be repeated",
    )
    compare.add_argument(
        "--part",
        action="append",
        type=_stretch,
        metavar="AXIS=START:STOP",
        help="the stretch of BEFORE's first input that AFTER ran on, as in 1=7:8; may be repeated",
    )
    compare.add_argument(
        "--backward", action="store_true", help="also compare gradients of a scalar output or .loss"
    )

    about = "write the offline page that opens snapshots"
    viewer = commands.add_parser("viewer", help=about, description=about)
    viewer.set_defaults(run=_viewer)

    for command in (run, report):
        command.add_argument(
            "--silence", action="append", default=[], metavar="CODE", help="leave out a finding"
        )
    for command, fails_on in (
        (run, "on a fault or a finding, or when no step was seen"),
        (report, "on a fault or a finding, or when values could not be checked"),
        (compare, "unless the runs are known to be equal"),
    ):
        command.add_argument("--check", action="store_true", help=f"exit with status 1 {fails_on}")
        command.add_argument("--json", action="store_true", help="print the result as JSON alone")

    for command, name in ((report, "report"), (compare, "comparison"), (viewer, "viewer")):
        command.add_argument(
            "-o", "--output", default=f"{name}.html", metavar="PATH", help="default: %(default)s"
        )
    return parser


def _module_hint(text: str) -> tuple[str, str]:
    before, _, after = text.partition("=")
    if not (before and after):
        raise argparse.ArgumentTypeError(f"{text!r} is not like h.*=layers.*")
    return before, after


def _stretch(text: str) -> tuple[int, slice | int]:
    axis, _, span = text.partition("=")
    try:
        bounds = [int(bound) if bound else None for bound in span.split(":")]
        return int(axis), slice(*bounds) if ":" in span else int(span)
    except (TypeError, ValueError):
        raise argparse.ArgumentTypeError(f"{text!r} is not like 1=7:8") from None


def _report(arguments: argparse.Namespace) -> int:
    if not arguments.silence:
        return _write_report(arguments)
    from torchlens_nb.cli.silenced import silenced

    with silenced(arguments.silence):
        return _write_report(arguments)


def _write_report(arguments: argparse.Namespace) -> int:
    names = [field.name for field in dataclasses.fields(HtmlReportOptions)]
    options = HtmlReportOptions(**{name: getattr(arguments, name) for name in names})
    check_outputs([arguments.output, arguments.save_trace], arguments.targets)

    from torchlens_nb.cli.silenced import check_codes
    from torchlens_nb.cli.targets import expand_ranks, open_target, opening_text, order_results

    targets = [found for target in arguments.targets for found in expand_ranks(target)]
    steps, for_each_rank = arguments.steps, "{rank}" in arguments.output
    steps.expected = sum(map(steps_to_open, targets)) + (len(targets) if for_each_rank else 1)
    results = [
        open_target(target, steps, backward=arguments.backward, profiled=arguments.profile)
        for target in targets
    ]
    check_codes(arguments.silence, results)
    if arguments.save_trace and not hasattr(results[0], "recording"):
        raise UsageError(f"--save-trace needs a trace or a run, and {targets[0]} is neither")
    several, ranks = len(targets) > 1 or targets != arguments.targets, None
    if several:
        results, ranks = order_results(results)
    # A job's log gets passed around too.
    public = [it.for_sharing(options.share_safe) for it in results[: None if arguments.json else 1]]
    if ranks and options.share_safe:
        ranks = ranks.without_values()
    steps.close()
    print(opening_text(public[0], ranks, gaps=arguments.check))
    if arguments.json:
        facts = [result.to_dict() for result in public]
        arguments.facts = facts[0] | ({"ranks": facts} if several else {})
    request = ReportRequest(arguments.arrays, arguments.graph, options, ranks)
    for result in results if for_each_rank else results[:1]:
        steps("Writing the report")
        path = result.write_html(arguments.output, request)
        steps.close()
        print(f"Wrote {path}")
    if arguments.save_trace:
        from torchlens_nb.export.saved import save

        print(f"Wrote {save(results[0].recording, arguments.save_trace)}")
    return int(any(not it.passed if arguments.check else it.crashed for it in results))


def _compare(arguments: argparse.Namespace) -> int:
    check_outputs([arguments.output], [arguments.before, arguments.after])

    from torchlens_nb.cli.targets import open_target
    from torchlens_nb.questions.compare.call import compare

    steps = arguments.steps
    steps.expected = steps_to_open(arguments.before) + steps_to_open(arguments.after) + 2
    before, after = (
        open_target(target, steps, backward=arguments.backward)
        for target in (arguments.before, arguments.after)
    )
    steps("Comparing")
    found = compare(
        before,
        after,
        rtol=arguments.rtol,
        atol=arguments.atol,
        match=arguments.match,
        modules=dict(arguments.module),
        part=arguments.part,
    )
    steps.close()
    print(found.as_text())
    steps("Writing the comparison")
    path = found.write_html(arguments.output, ReportRequest())
    steps.close()
    print(f"Wrote {path}")
    arguments.facts = found.to_dict() if arguments.json else None
    return int(found.crashed or (arguments.check and not found.passed))


def _viewer(arguments: argparse.Namespace) -> int:
    from torchlens_nb.export.viewer import write_viewer

    print(f"Wrote {write_viewer(arguments.output)}")
    return 0
