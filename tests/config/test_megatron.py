import dataclasses
import json
import pickle
import re
import shlex
import subprocess
import sys

import pytest

from anyshard.config.fields import settings_of
from anyshard.config.megatron.reading import ACCEPTED
from anyshard.config.megatron.unsupported import why_unsupported
from anyshard.config.train import TrainConfig
from anyshard.errors import InputError
from anyshard.model.tensors import count_parameters
from scripts import flag_reference

MODEL = "--num-layers 2 --hidden-size 48 --num-attention-heads 6 --seq-length 16"
VARUNA = """--nstages 4 --chunk_size 4 --batch_size 16 --gpus_per_node 4 --no_morphing --num-layers 16
    --hidden-size 1024 --num-attention-heads 16 --seq-length 1024 --max-position-embeddings 1024 --train-iters 100
    --lr-decay-iters 100 --data-path P --distributed-backend gloo --vocab-file V --merge-file M --save DIR
    --save-interval 1000
    --data-impl mmap --split 1000,0,0 --lr 0.00001 --min-lr 1e-5 --lr-decay-style cosine --weight-decay 1e-2
    --clip-grad 1.0 --use-cpu-initialization --warmup .05 --fp16 --varuna --profiling"""


def read(line, **options):
    return TrainConfig.from_argv(shlex.split(line), **options)


def architecture(line):
    return read(f"{MODEL} {line}").model.new_architecture(100, 16)


def problems(line):
    with pytest.raises(InputError) as caught:
        read(line)
    return str(caught.value)


def test_every_documented_flag_is_honoured_accepted_or_refused_by_name(shared):
    text = (shared / "formats" / "megatron-flags.md").read_text()
    names = set(re.findall(r"`(--[A-Za-z][\w-]*)", text)) - {"--flag"}
    assert len(names) > 250
    for name in sorted(names):
        try:
            read(name)
        except InputError as error:
            assert "unknown flag" not in str(error) and f"{name} is unsupported" not in str(error), name


def test_every_documented_execution_flag_leaves_the_maths_alone(shared):
    text = (shared / "formats" / "megatron-flags.md").read_text()
    table = text[text.index("## 2.") : text.index("| VA |")]
    values = {"--recompute-granularity": "full", "--recompute-method": "block", "--distributed-backend": "gloo"}
    values |= {"--profile-step-end": "20"}
    plain = read("--dialect nvidia --save s")
    honoured = {"no_overlap_p2p_communication", "wandb_logger", "cpu_optimizer"}
    for name, takes_value in re.findall(r"`(--[\w-]+)`( v)?", table):
        config = read(f"--dialect nvidia --save s {name} {values.get(name, '1') if takes_value else ''}")
        for section in ("model", "run", "optimizer", "schedule", "precision", "tokenizer"):
            assert getattr(config, section) == getattr(plain, section), name
        if name[2:].replace("-", "_") in set(ACCEPTED) - honoured:
            assert name.replace("_", "-") in config.notes[0]


def test_the_lines_that_wrote_the_fixtures_are_read(shared, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "ds_config.json").write_text("{}")
    dialects = {"epfl-llama": "epfllm", "bloom-deepspeed": "bigscience"}
    for path in (shared / "fixtures" / "checkpoints").glob("*/about.json"):
        about = json.loads(path.read_text())
        config = TrainConfig.from_argv(about["arguments"])
        assert config.run.dialect == dialects.get(path.parent.name, "nvidia")
        assert (config.parallel.tp, config.parallel.pp) == (about["layout"]["tp"], about["layout"]["pp"])


@pytest.mark.parametrize(
    ("foreign", "own"),
    [
        ("--warmup .05", "--lr-warmup-fraction 0.05"),
        ("--model-parallel-size=2 --nstages 3", "--tp 2 --pp 3"),
        ("--tp 4 --model-parallel-size 2 --tp 3", "--tp 3"),
        ("--use_rms_norm --no_tie_embed_logits", "--normalization RMSNorm --untie-embeddings-and-output-weights"),
        ("--use_rms_norm false", ""),
        ("--num_attention_heads_kv 2", "--group-query-attention --num-query-groups 2"),
        ("--num-query-groups 2", ""),
        ("--sliding_window_size 7", "--window-size 7,0"),
        ("--use-rotary-position-embeddings --no-position-embedding", "--position-embedding-type rope"),
        ("--checkpoint-activations --checkpoint-num-layers 2", "--recompute-granularity full --recompute-num-layers 2"),
        ("--skip-train-iteration-range 2-4 9", "--iterations-to-skip 2 3 4 9"),
        ("--eval-only true --load_iters 5", "--skip-train --ckpt-step 5"),
        ("--lr-decay-tokens 1_600 --seq-length 16", "--lr-decay-samples 100 --seq-length 16"),
        ("--zero-stage 1", "--use-distributed-optimizer"),
        ("--override-opt_param-scheduler --min-scale 2", "--override-opt-param-scheduler --min-loss-scale 2"),
        ("--batch-size 4", "--micro-batch-size 4"),
        ("--varuna --batch_size 8 --nproc-per-node 2", "--global-batch-size 8 --nproc-per-node 2"),
        ("--varuna --batch-size 8 --nproc-per-node 2", "--global-batch-size 16 --nproc-per-node 2"),
        ("--stage_to_rank_map '0,2,4;1,3,5;' --batch-size 8 --rank 0", "--pp 2 --global-batch-size 24"),
        (
            "--context-parallel-size 2 --micro-batch-size 3 --nproc-per-node 4",
            "--cp 2 --micro-batch-size 3 --nproc-per-node 4 --global-batch-size 6",
        ),
    ],
)
def test_a_foreign_spelling_means_what_ours_does(foreign, own):
    assert read(f"{foreign} --dialect nvidia").to_dict() == read(own).to_dict()


def test_varunas_line():
    config = read(VARUNA)
    parallel, run = config.parallel, config.run
    assert (parallel.pp, parallel.micro_batch_size, parallel.nproc_per_node, run.global_batch_size) == (4, 4, 4, 16)
    assert config.machines.profiling and config.machines.no_morphing
    assert (run.dialect, config.schedule.lr_warmup_fraction) == ("varuna", 0.05)
    assert config.precision.initial_loss_scale == 2**17
    assert config.notes == (
        "accepted as execution-only, with no effect here: --data-impl --use-cpu-initialization",
        "dialect varuna (inferred from --varuna)",
    )


def test_each_dialect_has_its_own_defaults():
    assert architecture("").mlp_bias and not architecture("--use_rms_norm").mlp_bias
    assert architecture("--use_rms_norm --use_bias").mlp_bias
    assert architecture("--use_rms_norm --dialect nvidia").mlp_bias
    assert architecture("--parallel-attn").mlp_bias and not architecture("--parallel_attn").mlp_bias
    assert architecture("--dialect varuna").activation == "gelu"
    assert architecture("--bias-gelu-fusion").activation == "gelu_tanh"
    assert read("--dialect varuna").schedule.lr_warmup_fraction == 0.01
    assert read("--dialect varuna --lr-warmup-iters 3").schedule.lr_warmup_fraction is None
    assert (read("").run.eval_interval, read("--deepspeed").run.eval_interval) == (None, 1000)
    assert not read(f"{MODEL} --use_rms_norm --hf-model m").model.disable_bias_linear


def test_only_a_bigscience_line_keeps_more_than_weights_at_finetune():
    assert read("--finetune").in_dialect("bigscience").checkpoint.finetune_keeps is None
    assert read("--finetune --dialect bigscience").checkpoint.finetune_keeps == "data"
    assert read("--finetune --deepspeed").checkpoint.finetune_keeps == "data-and-optimizer"


def test_rope_scaling_factor_has_two_meanings():
    line = "--position-embedding-type rope --rope-scaling-factor 4"
    assert architecture(f"{line} --dialect epfllm").rope_scaling.kind == "linear"
    assert architecture(f"{line} --use-rope-scaling").rope_scaling.kind == "llama3"
    assert architecture(line).rope_scaling is None and "no effect" in read(line).notes[0]
    assert "add --dialect" in problems(f"{line} --use_rms_norm --warmup .1")


def test_model_name_checks_the_other_flags():
    assert "--glu_activation swiglu, --no_tie_embed_logits" in problems(f"{MODEL} --model_name llama2 --use_rms_norm")
    llama = "--use_rms_norm --glu_activation swiglu --no_tie_embed_logits --position_embedding_type rotary"
    assert architecture(f"{llama} --model_name mistral").sliding_window == 4097
    assert architecture(f"{llama} --model_name llama").ffn_hidden_size == 4 * 48


def test_the_checkpoint_decides_only_an_open_dialect():
    config = read(f"{MODEL} --rope-scaling-factor 4 --mine 1", unknown=[]).replace(eval_interval=7, lr=0.5)
    settled = pickle.loads(pickle.dumps(config)).in_dialect("epfllm")
    assert (settled.run.dialect, settled.model.rotary_seq_len_interpolation_factor) == ("epfllm", 4)
    assert (settled.run.eval_interval, settled.schedule.lr, settled.model.disable_bias_linear) == (7, 0.5, False)
    assert settled.notes == ("dialect epfllm (inferred from the checkpoint)",)
    for decided in (settled, read("--dialect nvidia"), read("--varuna")):
        assert decided.in_dialect("bigscience") == decided
    assert TrainConfig().in_dialect("epfllm").run.dialect == "epfllm"


@pytest.mark.parametrize("line", [VARUNA, f"{MODEL} --use_bias --rope_scaling_factor 2", f"{MODEL} --use_rms_norm"])
def test_settings_read_again_are_the_same(line):
    settings = read(line).to_dict()
    assert TrainConfig.from_dict(json.loads(json.dumps(settings))).to_dict() == settings


def test_all_problems_come_in_one_message():
    message = problems(
        "--mamba-state-dim 8 --retro-num-neighbors 2 --img-h 2 --fp4-format e2m1 --fim-rate 5 "
        "--decoder-seq-length 8 --lr fast --use_rms_nrom --use-flash-attn 3 --data-impl --bf16 --fp16"
    )
    assert message.startswith("11 problems:")
    assert (message.count("is unsupported"), message.count("unknown flag")) == (6, 1)
    assert "did you mean --use-rms-norm?" in message and "--data-impl needs a value" in message


def test_no_flag_has_two_fates():
    own = {name for setting in settings_of(TrainConfig) for name in (setting.name, *setting.aliases)}
    assert not own & set(ACCEPTED)
    assert not [name for name in own if why_unsupported(name)]


def test_a_deepspeed_config_takes_effect(tmp_path):
    path = tmp_path / "ds.json"
    fp16 = {"enabled": True, "loss_scale": 0, "initial_scale_power": 12, "hysteresis": 3, "min_loss_scale": "auto"}
    settings = {"train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 3, "gradient_clipping": 0.5}
    settings |= {"fp16": fp16, "zero_optimization": {"stage": 1}, "curriculum_learning": {"enabled": False}}
    path.write_text(json.dumps(settings))
    config = read(f"--deepspeed_config {path} --nproc-per-node 4 --tp 2 --clip-grad 1 --bf16")
    expected = """--dialect bigscience --nproc-per-node 4 --tp 2 --micro-batch-size 2 --global-batch-size 12 --fp16
        --clip-grad 0.5 --initial-loss-scale 4096 --hysteresis 3 --use-distributed-optimizer"""
    assert config.to_dict() == read(expected).to_dict()
    assert f"{path} replaces --clip-grad 1.0 with 0.5" in config.notes


def test_deepspeeds_offloading_is_followed_or_named(tmp_path):
    path, host = tmp_path / "ds.json", {"device": "cpu"}
    path.write_text(json.dumps({"zero_optimization": {"stage": 3, "offload_optimizer": host, "offload_param": host}}))
    config = read(f"--deepspeed_config {path}")
    assert (config.parallel.zero, config.parallel.optimizer_cpu_offload) == (3, True)
    assert any("offload_param has no effect" in note for note in config.notes)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"zero_optimization": {"stage": 4}}', "--zero-stage is 4"),
        ('{"curriculum_learning": {"enabled": true}}', '"curriculum_learning" is unsupported'),
        ('{"train_batch_size": -1}', "ds.json: --global-batch-size is -1"),
        ('{"fp16": true}', "wrong kind"),
        ('{"train_batch_size": 8,', "not valid JSON"),
    ],
)
def test_a_bad_deepspeed_config_is_refused(tmp_path, content, message):
    (tmp_path / "ds.json").write_text(content)
    assert message in problems(f"--deepspeed_config {tmp_path / 'ds.json'}")


def test_reading_flags_imports_no_torch():
    script = "import sys, anyshard.config.train as t; t.TrainConfig.from_argv([]); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_flag_reference_is_current():
    assert flag_reference.PAGE.read_text() == flag_reference.render(), "run `python -m scripts.flag_reference`"


REFUSED_FOR_EXPERTS = {
    *("--moe-expert-capacity-factor", "--moe-pad-expert-input-to-capacity", "--moe-input-jitter-eps"),
    *("--moe-apply-probs-on-input", "--moe-latent-size", "--moe-router-force-load-balancing"),
    *("--mtp-use-repeated-layer", "--mtp-detach-heads", "--qk-clip", "--qk-clip-threshold", "--qk-clip-alpha"),
}


def test_every_flag_of_experts_latent_attention_and_muon_has_a_fate(shared):
    names = set(re.findall(r"`(--[a-z][\w-]*)", (shared / "formats" / "experts.md").read_text()))
    assert len(names) > 70
    refused = set()
    for name in names:
        try:
            read(name)
        except InputError as error:
            assert "unknown flag" not in str(error), name
            refused |= {name} if f"{name} is unsupported" in str(error) else set()
    assert refused == REFUSED_FOR_EXPERTS


PUBLISHED = """--use-mcore-models --disable-bias-linear --seq-length 4096 --normalization RMSNorm --swiglu --bf16
    --position-embedding-type rope --untie-embeddings-and-output-weights --moe-grouped-gemm --sequence-parallel
    --use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather --pipeline-model-parallel-size 4
    --micro-batch-size 1 --transformer-impl transformer_engine --auto-detect-ckpt-format --no-mmap-bin-files"""


def test_megatrons_line_for_mixtral():
    config = read(
        f"""{PUBLISHED} --num-layers 32 --hidden-size 4096 --ffn-hidden-size 14336 --num-attention-heads 32
        --group-query-attention --num-query-groups 8 --no-position-embedding --rotary-base 1000000 --num-experts 8
        --moe-router-topk 2 --moe-router-load-balancing-type aux_loss --moe-aux-loss-coeff 1e-2
        --moe-token-dispatcher-type alltoall --expert-model-parallel-size 8 --tokenizer-type Llama2Tokenizer
        --tokenizer-model tokenizer.model --num-layers-per-virtual-pipeline-stage 8"""
    )
    assert count_parameters(config.model.new_architecture(32000, 4096)) == 46_702_792_704
    assert config.parallel.ep == 8 and "--moe-token-dispatcher-type" in config.notes[0]


def test_megatrons_line_for_deepseek_v3():
    config = read(
        f"""{PUBLISHED} --num-layers 61 --hidden-size 7168 --ffn-hidden-size 18432 --num-attention-heads 128
        --kv-channels 128 --norm-epsilon 1e-6 --multi-latent-attention --qk-layernorm --q-lora-rank 1536
        --kv-lora-rank 512 --qk-head-dim 128 --qk-pos-emb-head-dim 64 --v-head-dim 128 --rotary-scaling-factor 40
        --mscale 1.0 --mscale-all-dim 1.0 --num-experts 256 --moe-layer-freq ([0]*3+[1]*58) --moe-ffn-hidden-size 2048
        --moe-shared-expert-intermediate-size 2048 --moe-router-load-balancing-type seq_aux_loss --moe-router-topk 8
        --moe-token-dispatcher-type flex --moe-enable-deepep --moe-router-pre-softmax --moe-aux-loss-coeff 1e-4
        --moe-router-group-topk 4 --moe-router-num-groups 8 --moe-router-topk-scaling-factor 2.5 --moe-permute-fusion
        --moe-router-score-function sigmoid --moe-router-enable-expert-bias --moe-router-bias-update-rate 1e-3
        --moe-router-dtype fp32 --mtp-num-layers 1 --mtp-loss-scaling-factor 0.1 --expert-model-parallel-size 64
        --tensor-model-parallel-size 2 --expert-tensor-parallel-size 1 --pipeline-model-parallel-layout Et*3|(tt|)*29m|L
        --recompute-granularity selective --recompute-modules mlp moe mla_up_proj layernorm --enable-experimental
        --cross-entropy-loss-fusion --cross-entropy-fusion-impl te --manual-gc --manual-gc-interval 10 --save run
        --save-interval 500 --save-retain-interval 10000 --dist-ckpt-strictness log_all --logging-level 40
        --tokenizer-type GPTSentencePieceTokenizer --tokenizer-model tokenizer.model"""
    )
    trunk = dataclasses.replace(config.model.new_architecture(129280, 4096), prediction_depths=0, prediction_loss=0.0)
    assert count_parameters(trunk) == 671_026_419_200
    assert any("--moe-router-dtype has no effect" in note for note in config.notes)


@pytest.mark.parametrize(
    ("line", "step"),
    [
        ("--moe-expert-capacity-factor 1.0", "balance with --moe-aux-loss-coeff"),
        ("--moe-router-topk-limited-devices 4", "use --moe-router-num-groups"),
        ("--topk 1 --moe-train-capacity-factor 1.0", "use Megatron-Core's --moe-router-topk"),
        ("--deepspeed", "drop --deepspeed"),
    ],
)
def test_experts_that_depend_on_the_layout_are_refused_with_the_next_step(line, step):
    assert step in problems(f"--num-experts 8 {line}")
