"""--dry-run: check the flags, and say what they come to."""

from collections.abc import Callable
from pathlib import Path

import yaml

from anyshard.checkpoint.destination import check_destination
from anyshard.comm.world import choose_device
from anyshard.config.environment import Seat
from anyshard.config.train import TrainConfig
from anyshard.training.execution import Hardware, device_memory
from anyshard.training.kernel_choice import with_kernels
from anyshard.training.origin import Origin, candidate_origins
from anyshard.training.plan import RunPlan, plan_run
from anyshard.training.report.console import say
from anyshard.training.report.summary import summarize
from anyshard.training.storage import check_export_folders, check_exports


def dry_run(
    config: TrainConfig, seat: Seat, planner: Callable[[TrainConfig, Origin, Hardware], RunPlan] = plan_run
) -> str:
    """Return the resolved settings as YAML that --config takes, under the run's summary as comments."""
    flags = config.checkpoint
    if flags.save:
        check_destination(Path(flags.save) / "a-new-checkpoint")
    device, backend = choose_device(config.parallel, seat)
    hardware = Hardware(seat.size, device.type, device_memory(device, seat.local_size))
    plan = with_kernels(planner(config, next(candidate_origins(config, say)), hardware), device)
    check_export_folders(flags)
    check_exports(plan)
    progress, defaults = plan.progress, type(config)().to_dict()
    settings = {name: value for name, value in plan.config.to_dict().items() if value != defaults[name]}
    settings.pop("dry_run", None)
    settings |= {name: getattr(progress, name) for name in ("seed", "seq_length", "global_batch_size", "data_order")}
    if plan.data.objective != "rl":
        settings |= {"objective": plan.data.objective, "micro_batch_size": plan.execution.micro_batch_size}
    lines = [*summarize(plan, device.type, backend), *(f"note: {note}" for note in plan.notes)]
    comments = [f"# {line}\n" for line in lines]
    return "".join(comments) + yaml.safe_dump({name.replace("_", "-"): value for name, value in settings.items()})
