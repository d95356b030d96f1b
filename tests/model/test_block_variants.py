"""Blocks with other norms, scales and gates, under the layouts that treat a block's input and output specially."""

import pytest
import torch

from anyshard.checkpoint.huggingface.read import open_huggingface
from anyshard.checkpoint.megatron.write import write_megatron
from anyshard.config.convert import ConvertConfig
from anyshard.config.train import TrainConfig
from anyshard.errors import InputError
from anyshard.kernels import reference
from anyshard.run.plan import plan_model
from tests.model.test_families import ONE_STEP, RANDOM_TOKENS
from tests.support.models import save_tiny_model
from tests.support.runs import AWKWARD, assert_same_steps, run_all

CLAMPED = AWKWARD | {"swiglu": False, "quick_geglu": True, "activation_func_clamp_value": 0.5, "glu_linear_offset": 1.0}
LAYOUTS = [
    {"tp": 2, "sequence_parallel": True, "recompute_granularity": "selective"},
    {"recompute_granularity": "selective", "activation_cpu_offload": True, "zero_stage": 3},
    {"cp": 2, "recompute_granularity": "full", "kernels": "reference"},
    {"pp": 2, "pipeline_schedule": "zero-bubble", "bitwise": True},
    {"tp": 2, "kernels": "triton"},
]


def test_the_flags_give_the_gate_of_gpt_oss():
    from transformers import GptOssConfig
    from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts

    a = plan_model(TrainConfig.from_dict(CLAMPED), 1)[0].architecture
    theirs = GptOssExperts(GptOssConfig(hidden_size=4, intermediate_size=4, num_local_experts=1))
    theirs.limit, x = 0.5, torch.randn(5, 2, 9, generator=torch.Generator().manual_seed(0))
    ours = reference.activate(x.flatten(1), None, a.activation, a.gated, a.activation_clamp, a.glu_offset)
    torch.testing.assert_close(ours, theirs._apply_gate(x.transpose(1, 2).flatten(1)))
    with pytest.raises(InputError, match="act on a gated MLP; add --quick-geglu"):
        plan_model(TrainConfig.from_dict(CLAMPED | {"quick_geglu": False}), 1)


@pytest.mark.parametrize(("name", "setting"), [("olmo2", "output_norms"), ("granite", "logit_scale")])
def test_megatron_s_formats_refuse_what_they_cannot_state(tmp_path, name, setting):
    save_tiny_model(name, tmp_path / "in")
    with pytest.raises(InputError, match=setting):
        write_megatron(open_huggingface(str(tmp_path / "in")), tmp_path / "out", ConvertConfig(to="megatron-dist"))


@pytest.mark.slow
def test_the_layout_does_not_show(tmp_path):
    models = [CLAMPED | {"train_iters": 2, "num_layers": 2, "eval_iters": 0}]
    for name in ("gemma2", "olmo3", "granite"):
        save_tiny_model(name, tmp_path / name)
        own = {"hf_model": tmp_path / name, "train_iters": 2, "lr": 1e-3, "hidden_dropout": 0.1, "eval_iters": 0}
        models.append(ONE_STEP | RANDOM_TOKENS | own | {"seq_length": 11, "global_batch_size": 3})
    runs = iter(run_all(2, [model | layout for model in models for layout in LAYOUTS]))
    for alone in run_all(1, models):
        for _ in LAYOUTS:
            assert_same_steps(next(runs).steps, alone.steps)
