"""`jaxdata check`."""

import warnings

import click

from jaxdata._cli import opening, output


@click.command("check")
@opening.takes_config
@output.json_option
def command(target: opening.Target, as_json: bool) -> None:
    """Read everything once, and list every bad file or record.

    It exits with 1 if there is one that the config does not skip by itself.
    """
    from jaxdata._config.build import Builder
    from jaxdata._config.nodes import ConfigError
    from jaxdata._inspect.damage import Problem, Scan

    document, scan = target.open().config, Scan()
    strict = Builder(document, sharded=False)
    lenient = Builder(document, sharded=False, skip_bad=True)
    warnings.filterwarnings("ignore", "(?s).* as damaged|ignore_errors left out")
    for name in target.names(document.names):
        try:
            ds, chosen = strict.dataset(name), True
        except ConfigError as refusal:
            if not strict.failed_to_open:
                raise
            try:  # A reader stops at the first damaged file, unless it is told to go on.
                ds, chosen = lenient.dataset(name), False
            except ConfigError:
                scan.add(Problem(name, str(refusal)))
                continue
            if not ds.skipped:
                scan.add(Problem(name, str(refusal)))
        for where, reason in ds.skipped:
            scan.add(Problem(where, reason, skipped=chosen))
        scan.dataset(name, ds)

    problems = list(scan.problems.values())
    bad = sum(not problem.skipped for problem in problems)
    lines = [
        ("" if where in reason else f"{where}: ") + reason + " (skipped by the config)" * skipped
        for where, reason, skipped in problems
    ]
    lines.append(f"Read {output.counted(scan.records, 'record')}: {bad or 'none'} bad.")
    facts = {"records": scan.records, "bad": bad, "problems": [p._asdict() for p in problems]}
    output.report(facts, lines, as_json)
    click.get_current_context().exit(int(bad > 0))
