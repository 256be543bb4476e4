"""Find the command that trains, also inside a launch script, and read its launcher and its cards from it."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from itertools import pairwise
from pathlib import Path, PurePath

from autotune.commands import flags, shell
from autotune.commands.flags import MSRUN_SCRIPT, SHELLS
from autotune.configs.tree import read_text
from autotune.core.errors import BadInputError
from autotune.core.programs import PYTHON
from autotune.core.spec import MASKS

CARDS_IN_A_SERVER = 8
CONFIG_SUFFIXES = (".yaml", ".yml", ".json", ".prototxt", ".pbtxt", ".toml")

# Where the ranks meet, by the usual variable: its placeholder, and its flags in the launchers.
RENDEZVOUS = {
    "MASTER_PORT": ("{port}", ("--master_port", "--master-port", "--main_process_port")),
    "MASTER_ADDR": ("{master_addr}", ("--master_addr", "--master-addr", "--main_process_ip")),
    "NODE_RANK": ("{node_rank}", ("--node_rank", "--node-rank", "--machine_rank")),
}

LAUNCHERS = {
    **{name: name for name in ("torchrun", "msrun", "deepspeed", "accelerate", "mpirun", "horovodrun")},
    "mpiexec": "mpirun",
    "torch.distributed.run": "torchrun",
    "torch.distributed.launch": "torchrun",
    "accelerate.commands.launch": "accelerate",
    "paddle.distributed.launch": "paddle",
}
_PER_NODE = ("--nproc_per_node", "--nproc-per-node", "--nproc", "--local_worker_num", "--num_gpus", "--npernode")
_IN_ALL = ("--worker_num", "--num_processes", "--num-processes", "-n", "-np", "--np")
_NODES = ("--nnodes", "--num_nodes", "--num_machines", "--num-machines")
_CARD_LISTS = ("--include", "--gpus", "--devices")
_TRAINER_CARDS = re.compile(
    r"(\S*[._])?((n|num)_?([gn]pu|device|card)s?|[gn]pus|devices|nproc(?=_per))(_per_(node|server|machine))?"
    r"|(\S*\.)?(num_processes|world_size|(device|[gn]pu)_(num|count|list|ids))"
)
_TRAINER_NODES = re.compile(r"(?:\S*\.)?(?:num_nodes|nnodes)")
_CARD_VARIABLES = ("RANK_SIZE", "DEVICE_NUM", "NPUS_PER_NODE", "GPUS_PER_NODE", "WORLD_SIZE")
_TRAINERS = ("llamafactory-cli", "lmf", "swift", "megatron", "trl", "yolo", "caffe", "axolotl", "tune", "fairseq-train")
_MAY_READ_ALL = re.compile(  # A sourced file sees the arguments too, but Huawei's set_env.sh and conda's take none.
    r"\$\{?[@*!]|\b(shift|getopts|eval|BASH_ARGV)\b|\bfor +\w+\s*(;|do\b)"
    r"|(^|[\s;&])(source|\.) +(?!.*(set_?env|conda|activate|bashrc))"
)
_CONFIG_FLAG = re.compile(r"|(.*_)?(config|cfg|conf|recipe|solver|opt|hyp|c|f)(_(file|path))?")
_DEEPSPEED_FLAG = re.compile(r"deepspeed.*|ds_config")
_WRAPPER = re.compile(r"nohup|time(out)?|env|exec|eval|setsid|stdbuf|taskset|numactl|nice|srun|uv|conda|poetry")


@dataclass(frozen=True)
class TrainingCommand:
    words: tuple[str, ...]
    variables: Mapping[str, str] = field(default_factory=dict)
    script: Path | None = None  # the launch script that holds it
    text: str = ""  # of that script, or of the quoted command that holds it
    in_shell: shell.Command | None = None
    has_variants: bool = False  # the script starts the trainer in other ways too, so its cards are not certain

    @property
    def launcher(self) -> str | None:
        return next((LAUNCHERS[name] for name in map(_name, self.words[: self.entry]) if name in LAUNCHERS), None)

    @cached_property
    def entry(self) -> int:
        """The place of the trainer itself: a script, a module or a program. Its own arguments follow."""
        is_launched = False
        for place, (before, word) in enumerate(pairwise(("", *self.words))):
            name = _name(word)
            is_module = before in ("-m", "--module") and word not in LAUNCHERS
            is_script = name.lower().endswith((".py", ".sh")) and not word.startswith("-")
            if (is_module and is_launched) or (is_script and (is_launched or place == 0)):
                return place
            if name in _TRAINERS and before not in ("-n", "--name"):  # A conda environment may be so named.
                return place
            is_launched |= name in (*LAUNCHERS, *SHELLS) or bool(PYTHON.fullmatch(name) or _WRAPPER.fullmatch(name))
        return len(self.words) - 1 if is_launched else 0

    @property
    def trainer(self) -> str:
        return self.words[self.entry] if self.words else ""

    @property
    def is_known_program(self) -> bool:
        """True for a trainer such as `swift` or `yolo`, which has its own flags and starts its own ranks."""
        return _name(self.trainer) in _TRAINERS

    @property
    def trainer_args(self) -> tuple[str, ...]:
        return self.words[self.entry + 1 :]

    @property
    def launcher_args(self) -> tuple[str, ...]:
        first = next((place for place, word in enumerate(self.words) if _name(word) in LAUNCHERS), self.entry)
        return self.words[first + 1 : self.entry]

    def option(self, *names: str) -> str | None:
        return next(filter(None, (flags.get_flag(self.launcher_args, name) for name in names)), None)

    @property
    def nodes(self) -> int:
        in_all, per_node = _count(self.option(*_IN_ALL)), _count(self.option(*_PER_NODE))
        own = (
            n for flag, n in flags.named_values(self.trainer_args).items() if _TRAINER_NODES.fullmatch(flags.key(flag))
        )
        stated = self.option(*_NODES) if self.launcher else next(own, self.variables.get("NNODES"))
        return _count(stated) or (max(1, in_all // per_node) if in_all and per_node else 1)

    @property
    def ranks(self) -> int | None:
        """The ranks on each node, if the launcher is told how many."""
        if self.has_variants:
            return None
        if self.launcher is None:
            return _count(self.variables.get("NPROC_PER_NODE")) if self.is_known_program else None
        if stated := self.option(*_PER_NODE):
            return _count(stated)
        if stated := self.option(*_IN_ALL):
            return (_count(stated) or 0) // self.nodes or None
        defaults = {"msrun": CARDS_IN_A_SERVER, "torchrun": 1} if all(map(shell.is_known, self.launcher_args)) else {}
        return _listed((self.option(*_CARD_LISTS) or "").rpartition(":")[2]) or defaults.get(self.launcher)

    @property
    def cards(self) -> int | None:
        """The cards on each node: the ranks, or else what the trainer's flags or the variables suggest."""
        signs = (
            cards_named(flags.named_values(self.trainer_args)),
            *(_listed(self.variables.get(mask)) for mask in MASKS.values()),
            *(_count(self.variables.get(name)) for name in _CARD_VARIABLES),
        )
        # A script that starts each rank by itself gives each of them one card.
        counts = [count for count in signs if count]
        return self.ranks or max(counts if self.in_background else counts[:1], default=None)

    @property
    def in_background(self) -> bool:
        return self.in_shell is not None and self.in_shell.end == "&"

    @property
    def output(self) -> slice | None:
        """Where the script's text names a file for the trainer's standard output."""
        return self.in_shell.output if self.in_shell else None

    @property
    def may_start_ranks(self) -> bool:
        """True if it may take several cards, although no count can be read from it."""
        names = map(flags.key, flags.named_values(self.trainer_args))
        says_so = any(re.search("distributed|ddp|local_rank", name) or _TRAINER_CARDS.fullmatch(name) for name in names)
        return says_so or self.trainer.endswith(".sh") or self.in_background or self.launcher is not None

    @property
    def configs(self) -> dict[str, bool]:
        """The files after a flag that says "config", or after none, each with whether it is DeepSpeed's."""
        found = {}
        for before, word in pairwise(("", *self.trainer_args)):
            flag, equals, path = word.partition("=")
            if not equals:
                flag, path = before if flags.FLAG.match(before) and "=" not in before else "", word
            is_deepspeed = bool(_DEEPSPEED_FLAG.fullmatch(name := flags.key(flag)))
            if (is_deepspeed or _CONFIG_FLAG.fullmatch(name)) and path.lower().endswith((*CONFIG_SUFFIXES, ".py")):
                found[path] = is_deepspeed
        return found

    def code(self, workdir: Path) -> str | None:
        """The trainer's source, or its name if there is none to read. `None` if the file is not here."""
        if not shell.is_known(self.trainer):
            return self.trainer
        module = workdir / f"{self.trainer.replace('.', '/')}.py"
        if self.trainer.endswith((".py", ".sh")):
            return _text(workdir / self.trainer) or None
        return _text(module) or _name(self.trainer)


def training_command(argv: tuple[str, ...], env: Mapping[str, str], workdir: Path) -> TrainingCommand:
    if (place := flags.quoted_command(argv)) is not None:
        if argv[place - 1].endswith(MSRUN_SCRIPT):
            return TrainingCommand(_as_msrun(flags.words_of(argv), argv[place + 1 :]), env)
        found = _in_script(argv[place], (), tuple(env.items()))
        return replace(found or TrainingCommand(argv, env), text=argv[place])
    own = TrainingCommand(argv, env)
    path = workdir / own.trainer
    if path.suffix.lower() != ".sh" or own.launcher or not (text := _text(path)):
        return own
    return replace(_in_script(text, own.trainer_args, tuple(env.items())) or own, script=path, text=text)


def unread_arguments(words: Sequence[str], workdir: Path) -> tuple[Path, int] | None:
    """A launch script that plainly ignores some of its arguments, and the place in `words` from which it does."""
    own = TrainingCommand(tuple(words))
    text = re.sub(r"(?m)^\s*(echo|printf)\b[^|>;&\n]*$", "", shell.uncommented(_text(path := workdir / own.trainer)))
    if path.suffix.lower() != ".sh" or not text or _MAY_READ_ALL.search(text):
        return None
    last = max(map(int, re.findall(r"\$\{?(\d+)", text)), default=0)
    return path, own.entry + 1 + last


def cards_named(values: Mapping[str, object]) -> int | None:
    """The number of cards that a trainer's own flags or keys ask for, as a count or as a list."""
    texts = {flags.key(name): str(value) for name, value in values.items()}
    counts = (_count(text) or _listed(text) for name, text in texts.items() if _TRAINER_CARDS.fullmatch(name))
    return max(filter(None, counts), default=None) or _listed(texts.get("device"))


@lru_cache(maxsize=16)
def _in_script(text: str, args: tuple[str, ...], env: tuple[tuple[str, str], ...]) -> TrainingCommand | None:
    """A script also converts data and evaluates. The training has a launcher, or the most arguments."""
    found = []
    for command in shell.commands(text, args, dict(env)):
        words = _unwrapped(command.words)
        if words[1:2] and words[1].endswith(MSRUN_SCRIPT) and words[2:]:
            words = _as_msrun(words[2].split(), words[3:])
        if words and "-c" not in words[:2] and "pip" not in words[:3]:
            found.append(TrainingCommand(words, command.variables, in_shell=command))
    best = max(found, key=_likelihood, default=None)
    if best is None:
        return None
    variants = {(other.launcher, other.ranks) for other in found if other.trainer == best.trainer}
    return replace(best, has_variants=len(variants) > 1 and best.trainer.endswith(".py"))


def _likelihood(command: TrainingCommand) -> tuple[bool, bool, int]:
    says_so = re.search(r"train|tun[ei]|\b(sft|pt|rlhf|fit)\b", " ".join(command.words[command.entry :][:2]))
    return command.launcher is not None, says_so is not None, len(command.words)


def _unwrapped(words: tuple[str, ...]) -> tuple[str, ...]:
    """The words from the interpreter, launcher or trainer on. A command that starts none of them gives no words."""
    for place, word in enumerate(words):
        name = _name(word)
        runs_wrapper = name in SHELLS and words[place + 1 :] and words[place + 1].endswith(MSRUN_SCRIPT)
        if name in (*LAUNCHERS, *_TRAINERS) or PYTHON.fullmatch(name) or name.endswith(".py") or runs_wrapper:
            return words[place:]
        if not _WRAPPER.fullmatch(_name(words[0])) and shell.is_known(words[0]):
            break
    return ()


def _as_msrun(words: Sequence[str], args: Sequence[str]) -> tuple[str, ...]:
    """The wrapper's arguments are positional, in a short form for one node and a long one for several."""
    one_node = ("worker_num", "master_port", "log_dir", "join")
    names = (one_node[0], "local_worker_num", "master_addr", one_node[1], "node_rank", *one_node[2:])
    given = zip(names if len(args) > 5 else one_node, args, strict=False)
    return ("msrun", *(f"--{name}={value}" for name, value in given), *words)


def _name(word: str) -> str:
    return PurePath(word).name


def _count(text: str | None) -> int | None:
    return int(text) if text and re.fullmatch(r"[0-9]{1,5}", text) else None


def _listed(text: str | None) -> int | None:
    return len(re.findall(r"\d+", text)) if text and re.fullmatch(r"\[?\d+(, ?\d+)*,?\]?", text) else None


def _text(path: Path) -> str:
    try:
        return read_text(path) if os.path.isfile(path) else ""  # noqa: PTH113 (never raises)
    except BadInputError:
        return ""
