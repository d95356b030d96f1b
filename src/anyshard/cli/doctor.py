"""anyshard doctor"""

import json

from anyshard.cli.usage import JsonFlag, Usage, names_of, print_help, wants_help
from anyshard.config.train import TrainConfig
from anyshard.doctor.finding import Finding
from anyshard.launch.local import on_all_ranks
from anyshard.launch.planning import automatic_layout

USAGE = Usage("doctor [--json] TRAIN_FLAGS", (JsonFlag,), names_of(TrainConfig))


def run(argv: list[str]) -> int:
    if wants_help(argv):
        return print_help(USAGE)
    with automatic_layout(TrainConfig.from_argv([word for word in argv if word != "--json"])) as config:
        return on_all_ranks(_on_rank, config.parallel, config, "--json" in argv)


def _on_rank(config: TrainConfig, as_json: bool) -> int:
    from anyshard.doctor.checkup import examine_run

    findings: list[Finding] = []
    rank = 0
    for rank, finding in examine_run(config):
        findings.append(finding)
        if rank == 0 and not as_json:
            text = "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in finding.text)
            print(f"{finding.verdict:<9}{finding.check:<9}{text}", flush=True)
    failures, warnings = (sum(each.verdict == verdict for each in findings) for verdict in ("failed", "warning"))
    if rank == 0 and as_json:
        print(json.dumps({"ready": not failures, "findings": [finding._asdict() for finding in findings]}))
    elif rank == 0:
        verdict = f"Not ready: {failures} failed" if failures else "Ready to train"
        print(f"\n{verdict}" + (f", with {warnings} warning{'s' * (warnings > 1)}." if warnings else "."))
    return int(failures > 0)
