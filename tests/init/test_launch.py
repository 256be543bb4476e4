"""What `init` reads from a command, or guesses from a config."""

import json
import shlex
import shutil
from pathlib import Path

import pytest
import yaml

from autotune import check
from autotune.core.errors import BadInputError
from autotune.core.layout import TrialFolder
from autotune.core.trial import Plan, Purpose
from autotune.target import load_target, render_trial
from tests.init.test_init import init
from tests.stacks.jobs import SAMPLES as STACK_SAMPLES
from tests.target.project import render

SAMPLES = Path(__file__).with_name("samples")
GOAL = "--metric acc --value 80"
MSRUN = (
    "msrun --worker_num={devices} --local_worker_num={devices} --master_port={port} --join=True --log_dir={out}/msrun"
)
FILES = {
    "train.py": "import argparse\n",
    "run_glue.py": "parser = HfArgumentParser((ModelArguments, TrainingArguments))\n",
    "own.yaml": "optim: {lr: 0.1}\nseed: 4\n",
    "child.yaml": "BASE: [../own.yaml]\nlr: 0.3\n",
    "data.yaml": "names: [cat]\nlr: 7\n",
    "lightning.yaml": "trainer: {devices: [0, 1, 2, 3]}\n",
    "accelerate.yaml": "num_processes: 4\n",
    "dist_train.sh": 'python -m torch.distributed.launch --nproc_per_node=$2 "$(dirname "$0")/train.py" $1 ${@:3}\n',
}


@pytest.fixture(autouse=True)
def repo(tmp_path):
    for samples in (SAMPLES, STACK_SAMPLES):
        shutil.copytree(samples, tmp_path, dirs_exist_ok=True)
    (tmp_path / "mm_config.py.txt").rename(tmp_path / "mm_config.py")
    (tmp_path / "configs").mkdir()
    for name, text in FILES.items():
        (tmp_path / ("configs" if name == "child.yaml" else "") / name).write_text(text)


def written(line):
    said = init(line)
    assert said.splitlines()[-1].startswith("Next: ")
    return yaml.safe_load(Path("target.yaml").read_text())["trial"], said


def places(trial):
    return {knob: entry.get("key") or entry.get("flag") or "values" for knob, entry in trial.get("knobs", {}).items()}


@pytest.mark.parametrize(
    ("command", "for_trials", "resources", "nodes"),
    [
        ("python train.py --data 'a b'", "python train.py --data 'a b'", None, 1),
        ("nohup env A=1 CUDA_VISIBLE_DEVICES=3 python train.py", "A=1 python train.py", None, 1),
        ("ASCEND_RT_VISIBLE_DEVICES=4,5 python train.py", "python train.py", {"NPU": 2}, 1),
        (
            "torchrun --nproc_per_node 2 train.py",
            "torchrun --nproc_per_node 2 --master_port={port} train.py",
            {"CPU": 2},
            1,
        ),
        ("torchrun --standalone --nproc-per-node=8 train.py", None, {"NPU": 8}, 1),
        (
            "python -m torch.distributed.run --nproc_per_node=4 --master_port 29500 -m pkg.train --master_port 1",
            "python -m torch.distributed.run --nproc_per_node=4 --master_port {port} -m pkg.train --master_port 1",
            {"NPU": 4},
            1,
        ),
        (
            "torchrun --nnodes 2 --node_rank 0 --master_addr 10.0.0.1 --nproc_per_node 8 train.py",
            "torchrun --nnodes 2 --node_rank {node_rank} --master_addr {master_addr} --nproc_per_node 8 "
            "--master_port={port} train.py",
            {"NPU": 8},
            2,
        ),
        ("mpirun --allow-run-as-root -n 4 python train.py -n 9", None, {"NPU": 4}, 1),
        ("deepspeed --include localhost:4,5,6,7 train.py", "deepspeed --master_port={port} train.py", {"NPU": 4}, 1),
        (
            "accelerate launch --config_file accelerate.yaml train.py",
            "accelerate launch --config_file accelerate.yaml --main_process_port={port} train.py",
            {"NPU": 4},
            1,
        ),
        (
            "msrun --bind_core=True python -u train.py",
            "msrun --bind_core=True --master_port={port} --join=True --log_dir={out}/msrun python -u train.py",
            {"NPU": 8},
            1,
        ),
        (
            "bash scripts/msrun_launcher.sh 'run_mindformer.py --config mindformers.yaml' 8",
            "bash scripts/msrun_launcher.sh 'run_mindformer.py --config {config}' 8 {port} {out}/msrun True 7200",
            {"NPU": 8},
            1,
        ),
        (
            "NPROC_PER_NODE=4 swift sft --model m",
            "NPROC_PER_NODE=4 MASTER_PORT={port} swift sft --model m",
            {"NPU": 4},
            1,
        ),
        ("yolo train data=data.yaml device=0,1,2,3", None, {"NPU": 4}, 1),
        ("python train.py trainer=ddp trainer.devices=4", None, {"NPU": 4}, 1),
        ("python -m rl.main reward.num_gpus=1 trainer.n_gpus_per_node=8 trainer.nnodes=1", None, {"NPU": 8}, 1),
        ("python train.py --gpu 3 --num_proc 16 --per_device_batch 4 --seq_per_gpu 8", None, None, 1),
        ("python train.py --world-size 4", None, {"NPU": 4}, 1),
        ("WORLD_SIZE=4 python train.py", None, {"NPU": 4}, 1),
        (
            "python train.py +trainer.num_nodes=2",
            "MASTER_PORT={port} MASTER_ADDR={master_addr} NODE_RANK={node_rank} python train.py +trainer.num_nodes=2",
            {"NPU": 8},
            2,
        ),
        ("bash dist_train.sh mm_config.py 8", "bash {config} mm_config.py 8", {"NPU": 8}, 1),
        ("python train.py fit --config lightning.yaml", "python train.py fit --config {config}", {"NPU": 4}, 1),
        ("./megatron_8npu.sh", "bash {config}", {"NPU": 8}, 1),
    ],
)
def test_the_launcher_and_the_cards_are_read_from_the_command(command, for_trials, resources, nodes):
    trial, said = written(f"{GOAL} -- {command}")
    assert shlex.split(trial["command"]) == shlex.split(for_trials or command)
    assert (trial.get("resources"), trial.get("nodes", 1), trial["attach"]) == (resources, nodes, True)
    assert "guess. To give" not in said
    assert check.compare(load_target(Path("target.yaml"))) == ()


HF_FLAGS = "--per_device_train_batch_size 8 --num_train_epochs 3 --learning_rate 2e-5 --output_dir out"


@pytest.mark.parametrize(
    ("command", "stack", "config", "knobs"),
    [
        ("python train.py -c own.yaml --data data.yaml", None, "own.yaml", {"lr": "optim.lr", "seed": "seed"}),
        ("python train.py --cfg=own.yaml --lr 0.5", None, "own.yaml", {"lr": "--lr", "seed": "seed"}),
        ("python train.py own.yaml --opts optim.lr 0.2", None, "own.yaml", {"seed": "seed"}),
        ("python train.py --cfg configs/child.yaml", None, "configs/child.yaml", {}),  # a copy would lose its base
        ("python train.py --lr 0.1 --max_lr 0.4 --amp --seed {seed}", None, None, {"amp_level": "values"}),
        ("python train.py model.optim.lr=3e-4 +seed=1", None, None, {"lr": "model.optim.lr", "seed": "+seed"}),
        ("yolo train data=data.yaml lr0=0.01 optimizer=SGD", None, None, {"lr": "lr0"}),
        ("bash dist_train.sh mm_config.py 8 --work-dir w", None, "dist_train.sh", {"output": "--work-dir"}),
        ("mim train mm_config.py -m big --lr 0.1", None, "mm_config.py", {"lr": "--lr"}),
        ("conda run -n yolo python train.py --lr 0.1", None, None, {"lr": "--lr"}),
        ("python train.py --train-iters 9 --lr-decay-style cosine --batch-size 4", None, None, {}),
        ("python gone.py --num_train_epochs 3 --per_device_train_batch_size 8", None, None, {}),
        ("python train.py --amp --opt-level O2", None, None, {"amp_level": "--opt-level"}),
        ("yolo train data=data.yaml lr0=0.01", None, None, {}),  # it then chooses the LR itself
        ("python tools/train.py mm_config.py --work-dir w", None, "mm_config.py", {"output": "--work-dir"}),
        (f"python run_glue.py {HF_FLAGS} --config_name huggingface.json", "huggingface", None, {}),
        (f"python run_glue.py {HF_FLAGS} --deepspeed ds_config.json", "huggingface", "ds_config.json", {}),
        (f"python train.py {HF_FLAGS}", None, None, {"lr": "--learning_rate", "output": "--output_dir"}),
        ("llamafactory-cli train factory_sft.yaml", "huggingface", "factory_sft.yaml", {}),
        ("megatron sft --micro_batch_size 1 --global_batch_size 8 --lr 1e-4", None, None, {"lr": "--lr"}),
        ("python train.py --micro-batch-size 1 --global-batch-size 8 --lr 1e-4", "megatron", None, {}),
        ("python train.py --sched cosine --warmup-lr 1e-6 --model-ema --reprob 0.25", None, None, {}),
        ("python train.py -c mindcv.yaml", "mindcv", "mindcv.yaml", {}),
    ],
)
def test_the_config_the_stack_and_the_knobs_are_read_from_the_command(command, stack, config, knobs):
    trial, _ = written(f"{GOAL} -- {command}")
    assert (trial.get("stack"), trial.get("config"), places(trial)) == (stack, config, knobs)


@pytest.mark.parametrize(
    ("command", "sent"),
    [
        ("python train.py model.lr=0.1 epochs=2", "model.lr=0.05 epochs=2"),
        ("llamafactory-cli train factory_sft.yaml learning_rate=0.1", " learning_rate=0.05"),
    ],
)
def test_an_override_is_changed_in_place(tmp_path, command, sent):
    init(f"{GOAL} -- {command}")
    target = load_target(Path("target.yaml"))
    spec = render_trial(target, 0, Plan(target.start | {"lr": 0.05}, 1, Purpose.TRIED, ""), TrialFolder(tmp_path / "t"))
    assert target.start["lr"] == 0.1
    assert " ".join(spec.launch.argv).endswith(sent)


@pytest.mark.parametrize(
    ("config", "stack", "command", "resources", "knobs"),
    [
        (
            "yolo_args.yaml",
            None,
            "yolo train cfg={config}",
            None,
            {"amp_level": "values", "lr": "lr0", "warmup": "warmup_epochs", "seed": "seed"},
        ),
        (
            "swift_launch.sh",
            None,
            "bash {config}",
            {"NPU": 4},
            {"amp_level": "torch_dtype", "lr": "learning_rate", "warmup": "warmup_ratio", "output": "output_dir"},
        ),
        ("factory_sft.yaml", "huggingface", "llamafactory-cli train {config}", None, {}),
        ("ds_config.json", "huggingface", "python train.py --deepspeed {config}", None, {}),
        (
            "mm_config.py",
            None,
            "python tools/train.py {config} --work-dir work_dirs",
            None,
            {"output": "--work-dir"},
        ),
        ("npu_launch.sh", None, "bash {config}", None, {"amp_level": "values", "lr": "learning_rate"}),
        (
            "zoo_nested.yaml",
            "modelzoo",
            "python train.py --config_path {config}",
            None,
            {},
        ),
        ("megatron_8npu.sh", "megatron", "bash {config}", {"NPU": 8}, {}),
    ],
)
def test_a_config_alone_gets_its_trainers_command(config, stack, command, resources, knobs):
    Path("train.py").unlink()
    trial, said = written(f"{config} --reference train_and_eval_acc_state.json")
    assert (trial.get("stack"), trial.get("resources"), places(trial)) == (stack, resources, knobs)
    assert trial["command"].replace("python3", "python") == command
    assert ("The command is a guess" in said) != config.endswith(".sh")
    assert "Cannot start" in said and "Next: edit it" in said


@pytest.mark.parametrize(
    ("config", "edit", "cards", "command"),
    [
        (
            "mindyolo.yaml",
            "is_parallel: False",
            8,
            f"{MSRUN} train.py --config {{config}} --run_eval True --log_interval 10 --is_parallel True",
        ),
        ("mindcv.yaml", "", 1, "train.py --config {config} --distribute False"),
        ("mindocr.yaml", "", 1, "tools/train.py --config {config} -o system.distribute=False"),
        ("zoo_nested.yaml", "run_distribute: False\ndevice_num: 1", 8, "{config} --run_distribute True --device_num=8"),
        ("zoo_nested.yaml", "is_distributed: 0", 8, "{config} --is_distributed 1"),
    ],
)
def test_a_guess_sets_the_repos_switch_for_the_number_of_cards(config, edit, cards, command):
    Path(config).write_text(f"{Path(config).read_text()}\n{edit}\n")
    trial, _ = written(f"{config} {GOAL} --resources NPU={cards}")
    assert trial["command"].endswith(command)
    assert check.compare(load_target(Path("target.yaml"))) == ()


@pytest.mark.parametrize(
    ("log", "metric"), [("seg_headline.log", "mIoU"), ("train_and_eval_acc_state.json", "eval_token_acc")]
)
def test_the_metric_is_the_one_that_a_paper_would_quote(log, metric):
    init(f"factory_sft.yaml --reference {log}")
    assert load_target(Path("target.yaml")).reference.metric == metric


def test_a_sharded_research_model_gets_its_nodes_and_its_code():
    Path("research/net/7b").mkdir(parents=True)
    Path("research/net/net_config.py").touch()
    text = Path("mindformers.yaml").read_text().replace("base_config: ", "base_config: ../../../")
    extra = "    auto_register: net_config.NetConfig\nparallel_config: {pipeline_stage: 2}\n"
    Path("research/net/7b/tune.yaml").write_text(text + extra)
    trial, _ = written(f"research/net/7b/tune.yaml {GOAL}")
    assert (trial["resources"], trial["nodes"]) == ({"NPU": 8}, 2)
    assert {"--worker_num=16", "--node_rank={node_rank}"} <= set(trial["command"].split())
    assert trial["command"].endswith("--register_path research/net")
    assert "MindSpore 2.3" in Path("target.yaml").read_text()


@pytest.mark.parametrize(("stages", "cards", "nodes"), [(3, 3, 1), (12, 6, 2), (20, 5, 4), (24, 8, 3)])
def test_a_sharded_models_cards_are_split_evenly_and_none_is_lost(stages, cards, nodes):
    extra = f"parallel_config: {{data_parallel: 1, model_parallel: 1, pipeline_stage: {stages}}}\n"
    Path("tune.yaml").write_text(Path("mindformers.yaml").read_text() + extra)
    trial, _ = written(f"tune.yaml {GOAL}")
    assert (trial["resources"], trial.get("nodes", 1)) == ({"NPU": cards}, nodes)


@pytest.mark.parametrize(
    "text",
    [
        "name: mine\nmax_iter: 100\nbase_lr: 0.1\n",
        "micro_batch_size: 2\nglobal_batch_size: 8\n",
        "base_config: none\nlr: 0.1\n",
        "lr_scheduler_type: cosine\nlearning_rate: 0.1\n",
        "ckpt_save_dir: out\nmodel: mine\n",
    ],
)
def test_a_few_shared_keys_name_no_stack(text):
    Path("mine.yaml").write_text(text)
    assert "stack" not in written(f"mine.yaml {GOAL}")[0]


@pytest.mark.parametrize(
    "command",
    ["python train.py --multiprocessing-distributed", "python train.py devices=auto", "bash outer.sh", "bash loop.sh"],
)
def test_a_count_that_cannot_be_read_is_pointed_out(command):
    Path("outer.sh").write_text("bash dist_train.sh mm_config.py 8\n")
    Path("loop.sh").write_text("RANK_SIZE=1; for i in $(seq 0 7); do python train.py --rank $i & done\n")
    assert "how many cards" in written(f"{GOAL} -- {command}")[1]


def test_a_launch_script_of_the_trainer_can_be_resumed(tmp_path):
    Path("tune.sh").write_text(f"python run_glue.py {HF_FLAGS}\n")
    assert written(f"{GOAL} -- bash tune.sh")[0]["stack"] == "huggingface"
    target = load_target(Path("target.yaml"))
    spec = render_trial(target, 0, Plan(target.start, 1, Purpose.TRIED, ""), TrialFolder(tmp_path / "t"))
    assert f"--resume_from_checkpoint {tmp_path}/t/out/{{checkpoint}}" in spec.resume.files["tune.sh"]


@pytest.mark.parametrize(
    ("arguments", "is_missing"),
    [
        ("-c configs/gone.yaml", True),
        ("configs/gone.py", True),
        ("--cfg built_in.yaml", False),
        ("--report results/later.yaml", False),
    ],
)
def test_a_config_that_is_not_there_is_pointed_out(arguments, is_missing):
    assert ("the config " in written(f"{GOAL} -- python train.py {arguments}")[1]) == is_missing


def test_targets_in_one_folder_get_run_folders_of_their_own():
    outputs = [Path(f"{name}.yaml") for name in "abc"]
    for output in outputs:
        init(f"{GOAL} -o {output} -- python train.py -c own.yaml")
    assert [load_target(output).name for output in outputs] == ["own", "own-2", "own-3"]


def test_a_hydra_config_stays_in_its_folder(tmp_path):
    Path("configs/app.yaml").write_text("defaults: [{model: small}]\nlr: 0.1\n")
    trial, _ = written(f"configs/app.yaml {GOAL}")
    assert trial["command"].endswith(f"--config-path {tmp_path}/configs --config-name app")
    assert places(trial) == {}


@pytest.mark.parametrize("line", ["-- 'python train.py -c own.yaml'", "own.yaml -- python train.py -c own.yaml"])
def test_the_command_may_be_quoted_or_follow_a_config(line):
    assert written(f"{GOAL} {line}")[0]["command"] == "python train.py -c {config}"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--command 'python train.py' -- python train.py", "given twice"),
        ("-- 'python train.py | tee log'", "needs a shell"),
        ("-- A=1", "give your training command"),
    ],
)
def test_a_mistaken_command_is_refused(line, message):
    with pytest.raises(BadInputError, match=message):
        init(f"{GOAL} {line}")


@pytest.mark.parametrize("scale", [{}, {"loss_scale": 0}])
def test_deepspeeds_half_type_and_loss_scale_go_by_its_own_keys(scale):
    Path("engine.json").write_text(json.dumps({"train_batch_size": 8, "fp16": {"enabled": True, **scale}}))
    trial, _ = written(f"{GOAL} -- deepspeed train.py --deepspeed_config engine.json --lr 0.1")
    target = load_target(Path("target.yaml"))
    assert (trial["config"], target.start["amp_level"], target.start["loss_scale"]) == (
        "engine.json",
        "fp16",
        "dynamic",
    )
    scaled, in_bf16 = render(target, {"loss_scale": 128}), render(target, {"amp_level": "bf16"})
    assert json.loads(scaled.files["engine.json"])["fp16"] == {"enabled": True, "loss_scale": 128}
    assert [json.loads(in_bf16.files["engine.json"])[half]["enabled"] for half in ("fp16", "bf16")] == [False, True]
    assert not (scaled.attach or in_bf16.attach)
