"""--dry-run: check the flags, and say what they come to."""

import yaml

from anyshard.checkpoint.destination import check_destination
from anyshard.comm.world import choose_device, likely_backend
from anyshard.config.environment import Seat
from anyshard.config.train import TrainConfig
from anyshard.run.execution import Hardware, device_memory
from anyshard.run.exports import check_exports
from anyshard.run.kernel_choice import with_kernels
from anyshard.run.origin import Origin, candidate_origins, first_usable
from anyshard.run.plan import Planner
from anyshard.store.paths import path_of
from anyshard.terminal import printable, warn
from anyshard.training.benchmarks import rehearse_benchmarks
from anyshard.training.report.summary import summarize


def dry_run(config: TrainConfig, seat: Seat, planner: Planner) -> str:
    """Return the resolved settings as YAML that --config takes, under the run's summary as comments."""
    flags = config.checkpoint
    if flags.save:
        check_destination(path_of(flags.save) / "a-new-checkpoint")
    device = choose_device(config.parallel, seat)
    backend, sharers = likely_backend(config.parallel, seat, device)
    hardware = Hardware(seat.size, device.type, device_memory(device, sharers))
    origin = first_usable(candidate_origins(config, warn), Origin.checked, warn)
    plan = with_kernels(planner(config, origin, hardware), device)
    check_exports(plan)
    if config.benchmarks.task_names:
        rehearse_benchmarks(plan.config, plan.model.architecture, plan.tokenizer, seat.size)
    progress, defaults = plan.progress, type(config)().to_dict()
    settings = {name: value for name, value in plan.config.to_dict().items() if value != defaults[name]}
    settings.pop("dry_run", None)
    settings |= {name: getattr(progress, name) for name in ("seed", "seq_length", "global_batch_size", "data_order")}
    if plan.data.objective != "rl":
        settings |= {"objective": plan.data.objective, "micro_batch_size": plan.execution.micro_batch_size}
    lines = [*summarize(plan, device.type, backend), *(f"note: {note}" for note in plan.notes)]
    lines += [f"warning: {warning}" for warning in plan.warnings]
    comments = [f"# {part}\n" for line in lines for part in printable(line).splitlines()]
    return "".join(comments) + yaml.safe_dump({name.replace("_", "-"): value for name, value in settings.items()})
