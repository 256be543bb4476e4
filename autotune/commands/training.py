"""Find the command that trains, also inside a launch script, and read and edit its launcher's arguments."""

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
MSRUN_LOGS = "{out}/msrun"
CONFIG_SUFFIXES = (".yaml", ".yml", ".json", ".prototxt", ".pbtxt", ".toml")

# These variables say where the ranks meet. Each has a placeholder, and flags in the launchers.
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
# These launchers are told where the ranks meet. Given one of its flags here, each ignores the trial's own cards.
_TAKE_A_PORT = {"torchrun": (), "msrun": (), "deepspeed": ("--num_gpus", "--include"), "accelerate": ("--gpu_ids",)}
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
    in_shell: shell.ShellCommand | None = None
    has_variants: bool = False  # The script starts the trainer in other ways too, so its cards are not certain.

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
    def runs_python_file(self) -> bool:
        return self.trainer.endswith(".py")

    @property
    def runs_shell_script(self) -> bool:
        return self.script is not None or self.trainer.endswith(".sh")

    @property
    def shows_all_flags(self) -> bool:
        """False for a launch script or a program, which may add flags of its own."""
        return self.runs_python_file and self.script is None

    @property
    def is_known_program(self) -> bool:
        """True for a trainer such as `swift` or `yolo`, which has its own flags and starts its own ranks."""
        return _name(self.trainer) in _TRAINERS

    @property
    def trainer_args(self) -> tuple[str, ...]:
        return self.words[self.entry + 1 :]

    @property
    def values(self) -> dict[str, str | None]:
        """The trainer's own flags and overrides, by their names as keys."""
        return {flags.key(flag): value for flag, value in flags.named_values(self.trainer_args).items()}

    @property
    def launcher_args(self) -> tuple[str, ...]:
        first = next((place for place, word in enumerate(self.words) if _name(word) in LAUNCHERS), self.entry)
        return self.words[first + 1 : self.entry]

    def option(self, *names: str) -> str | None:
        """The launcher's value for the first of these flags that it is given."""
        return next(filter(None, (flags.get_flag(self.launcher_args, name) for name in names)), None)

    @property
    def nodes(self) -> int:
        in_all, per_node = _count(self.option(*_IN_ALL)), _count(self.option(*_PER_NODE))
        own = (count for name, count in self.values.items() if _TRAINER_NODES.fullmatch(name))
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
            cards_named(self.values),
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
        says_so = any(re.search("distributed|ddp|local_rank", n) or _TRAINER_CARDS.fullmatch(n) for n in self.values)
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
        if self.trainer.endswith((".py", ".sh")):
            return _text(workdir / self.trainer) or None
        return _text(workdir / f"{self.trainer.replace('.', '/')}.py") or _name(self.trainer)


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
    """The script's training command. It has a launcher or the most arguments, unlike an evaluation."""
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
    return replace(best, has_variants=len(variants) > 1 and best.runs_python_file)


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
    """The command that `msrun_launcher.sh` runs. It takes a short form for one node and a long one for several."""
    one_node = ("worker_num", "master_port", "log_dir", "join")
    names = (one_node[0], "local_worker_num", "master_addr", one_node[1], "node_rank", *one_node[2:])
    given = zip(names if len(args) > 5 else one_node, args, strict=False)
    return ("msrun", *(f"--{name}={value}" for name, value in given), *words)


def for_trials(argv: tuple[str, ...], training: TrainingCommand, nodes: int) -> tuple[str, ...]:
    """The command for trials that run side by side: each has its own cards, port and logs, and waits for its ranks."""
    place = flags.quoted_command(argv)
    if place is not None and argv[place - 1].endswith(MSRUN_SCRIPT):
        cards = str(training.ranks or "{devices}")
        meeting = (cards, "{master_addr}", "{port}", "{node_rank}") if nodes > 1 else ("{port}",)
        waiting = ("True", "7200")  # The wrapper joins its ranks, with its own default timeout.
        return (*argv[: place + 1], training.option("--worker_num") or cards, *meeting, MSRUN_LOGS, *waiting)
    words, close = flags.editable(argv)
    own = TrainingCommand(tuple(word for word in words if word.partition("=")[0] not in MASKS.values()))
    # A launcher's own flags end where the trainer's interpreter or `-m` begins.
    start = max((at for at in range(own.entry) if _name(own.words[at]) in LAUNCHERS), default=0)
    interpreter = re.compile(f"-m|--module|{PYTHON.pattern}")
    end = next((at for at in range(start + 1, own.entry) if interpreter.fullmatch(_name(own.words[at]))), own.entry)
    return close([*_with_rendezvous(own.words[:end], own.launcher, nodes), *own.words[end:]])


def _with_rendezvous(words: tuple[str, ...], launcher: str | None, nodes: int) -> tuple[str, ...]:
    wanted: dict[str, str] = {}
    for name, (placeholder, spellings) in RENDEZVOUS.items():
        is_needed = launcher in _TAKE_A_PORT and (nodes > 1 or name == "MASTER_PORT")
        usual = [spellings[-1 if launcher == "accelerate" else 0]] if is_needed else []
        wanted |= dict.fromkeys([flag for flag in spellings if flags.has_flag(words, flag)] or usual, placeholder)
    if endpoint := next((flag for flag in ("--rdzv_endpoint", "--rdzv-endpoint") if flags.has_flag(words, flag)), None):
        wanted = {endpoint: "{master_addr}:{port}"}
    if "--standalone" in words:  # torchrun then finds a free port itself.
        wanted = {}
    if launcher == "msrun":
        wanted |= {"--join": "True", "--log_dir": MSRUN_LOGS}
    if launcher == "torchrun" and nodes > 1 and not flags.has_flag(words, "--nnodes"):
        wanted["--nnodes"] = str(nodes)
    for flag in _TAKE_A_PORT.get(launcher or "", ()):
        words = flags.drop_flag(words, flag, values=1)
    for flag, value in wanted.items():
        words = flags.set_flag(words, flag, value) if flags.has_flag(words, flag) else (*words, f"{flag}={value}")
    return words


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
