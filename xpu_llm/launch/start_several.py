"""From a list of models to engines that are loaded when they are needed."""

import sys
from collections.abc import Sequence
from functools import partial

from xpu_llm.base.errors import InputError, RefusedError
from xpu_llm.checkpoint.description import describe
from xpu_llm.checkpoint.source import side_files
from xpu_llm.launch import start
from xpu_llm.launch.first_files import FirstFiles
from xpu_llm.launch.placement import Placement
from xpu_llm.launch.run_config import read_run_config
from xpu_llm.launch.several import Listed, check_list, naming, planned_together
from xpu_llm.launch.speculation import draft_source
from xpu_llm.launch.worker_configs import all_stamps, first_configs, restart_configs
from xpu_llm.memory.plan import Plan, RunConfig
from xpu_llm.memory.together import Together
from xpu_llm.reports import report, together_report
from xpu_llm.supervisor.supervisor import Supervisor
from xpu_llm.supervisor.switcher import SwitchedModel


def check_models(models: Sequence[Listed]) -> None:
    """Before any weights are downloaded."""
    check_list(models)
    _checked_plan(models)


def downloaded_models(models: Sequence[Listed]) -> Together:
    """Their files may show more than their configs did."""
    for model in models:
        with naming(model):
            side_files(model.args.weights_source(), model.args.tokenizer_source())
            for source in (model.args.weights_source(), draft_source(model.args)):
                if source and model.args.load_format != "dummy":
                    source.reject_adapter()
                    source.weight_files()
    together = _checked_plan(models)
    for index, model in enumerate(models):
        start.name_idle_flags(model.args, together.members[index].plan)
        if index in together.refused:
            print(
                f"Warning: {model.name} does not fit, and --allow-overcommit accepts that.", file=sys.stderr
            )
    return together


def switched_model(model: Listed, planned: Plan) -> SwitchedModel:
    """Every load is planned as a restart is, for the memory that is free then."""
    args, placement = model.args, Placement(model.args)
    configs = first_configs(args, planned, placement, on_demand=True)
    files = FirstFiles(all_stamps(configs))
    engine = Supervisor(
        placement.executor,
        configs,
        partial(restart_configs, args, configs, planned, placement, files),
        args.step_timeout,
    )
    # Any earlier, and reading its files would take the disk from a load that needs only the weights cache.
    return SwitchedModel(model.name, engine, args.sleep_idle_seconds, on_loaded=files.read)


def _run_config(model: Listed) -> RunConfig:
    start.reject_described_machine(model.args)
    return read_run_config(model.args, describe(model.args.weights_source()).model, Placement(model.args))


def _checked_plan(models: Sequence[Listed]) -> Together:
    together = planned_together(models, _run_config)
    for index, model in enumerate(models):
        with naming(model):
            planned = together.members[index].plan
            if index in together.refused and not (model.args.allow_overcommit and planned.holds_its_users):
                raise RefusedError("\n".join(together_report.refusal(together, index, model.name)))
            if gap := next(iter(report.gaps(planned)), None):
                raise InputError(f"This version does not support {gap}.")
    return together
