"""The formats that have a name, and the few lines that cannot be read by the names beside their numbers.

Patterns match a line's template. A space stands for any padding or none, `<n>` for any number, and another word in
angle brackets for the number with that role. Every repeat is bounded, so the cost is linear in a line's length.
"""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import cache

from autotune.core.events import Topic
from autotune.core.findings import NON_FINITE, SCALE_COLLAPSE
from autotune.logs.fields import MARK, WORD_VALUE


@dataclass(frozen=True, eq=False)
class Rule:
    """Reads one print statement. `<overflow>` is no text at all, and counts one."""

    pattern: str
    is_header: bool = False  # It states a length once, before training.
    is_inline: bool = False  # It may stand in the middle of a record.
    gave_up: str | None = None  # the kind of finding that this line amounts to
    topic: Topic | None = None  # of the notice that this line amounts to


@dataclass(frozen=True, eq=False)
class Format:
    name: str
    starts: tuple[str, ...] = ()  # how its records begin, which is all that it takes to name it
    rules: tuple[Rule, ...] = ()
    is_known: bool = True  # Its lines are surely a trainer's, so they outrank those that are read by names alone.
    counts_from: int = 1  # the number of the first epoch, and of an epoch's first step
    prints_overflows: bool = False  # A log that reports no overflow had none.
    omits_nan: bool = False  # It leaves a loss that is NaN out of its line.
    steps_from_bar: bool = False
    wraps: str | None = None  # a format whose logs go by this one's name once they hold a line of this one


@cache
def compiled(pattern: str) -> re.Pattern[str]:
    def number(role: re.Match[str]) -> str:
        special = {"n": f"(?:{MARK}|{WORD_VALUE})", "overflow": "(?P<overflows>)"}
        return special.get(role[1], f"(?P<{role[1]}>{MARK}|{WORD_VALUE})")

    return re.compile(re.sub(r"<(\w+)>", number, pattern.replace(" ", r"[\x20\t]{0,60}")))


_TENSOR = r"(?:Tensor\(shape=\[<n>?\], dtype=\w{1,10}, (?:value= )?)?\[? "
_TENSOR_END = r" \]?\)?"
_UNTITLED = "".join(rf"(?<![a-z)]:\x20{{{n}}}...)(?<![:=]\x20\0:\x20{{{n}}}...)" for n in (1, 2, 3))
_CAFFE_RULES = (Rule(r"Iteration <step>, Testing net"), Rule(r"max_iter: <steps>", is_header=True))

# Libraries and many trainers print these lines, so they say nothing of a log's format.
_COMMON_RULES = (
    Rule(
        r"(?i:overflow|inf or nan|nan or inf)<overflow>[^|\0]{0,100}?"
        r"(?i:(?:ing|ed|set) (?:the )?(?:loss[\x20_]?)?scale to|current scale is):? <scale>"
    ),
    Rule(r"Minimum loss scale reached", gave_up=SCALE_COLLAPSE),
    Rule(r"Loss (?:is (?i:nan|-?inf), stopping training|became infinite or NaN)", gave_up=NON_FINITE),
    Rule(r"Invalid loss, terminating|diverged with loss = NaN", gave_up=NON_FINITE),
    Rule(r"Error: (?=.{0,100}?(?i:loss|grad|backward)).{0,100}?\b(?i:nans?|non-finite)\b", gave_up=NON_FINITE),
    # tqdm. A bar with a title counts something else, such as files, and one with a loss is a record itself.
    Rule(
        rf"\0%[|\x20]{_UNTITLED}(?:[^|]{{0,300}}\|)? <bar>/<steps> "
        r"\[(?:<hours>:)?<minutes>:<seconds>\x3c[^,]{1,20}, (?:\?it/s|<rate>it/s|<period>s/it)(?![^\]]{0,300}(?i:loss))"
        r"(?:,[^\]]{1,300}\])?"
    ),
    Rule(r"^ <step>: <loss>, <n> avg(?: loss)?, <lr> rate"),  # Darknet
    Rule(r"TRAIN (?:\|[^|]{1,30}\| )?Batch <epoch>/<step> loss <loss>"),  # WeNet
    # pycocotools
    Rule(r"Average Precision \(AP\) @\[ IoU=<n>:<n> \| area= all \| maxDets= <n> \] = <AP>"),
    Rule(r"Average (?:Precision|Recall) \(A[PR]\) @\[[^\]]{1,80}\] = <n>"),
    Rule(r"epoch time: <lapse> ms", is_inline=True),  # MindSpore's only clock
)
GENERIC = Format("generic", (r"result: \{",), _COMMON_RULES, is_known=False)

# Where two match at one place, the earlier wins.
FORMATS = (
    Format("mindcv", (r"Epoch: (?:\[ <n>/ <n>\]|<n>), batch: \[", r"(?<=Validation\x20)Top_\d")),
    Format(
        "mindyolo",
        (r"Epoch <n>/<n>, (?:Step <n>/<n>, (?:imgsize|loss:)|eval accuracy)",),
        (
            Rule(r"overflow, (?:still update, |drop step, )?loss scale adjust to<overflow> <scale>"),
            Rule(r"this step grad overflow<overflow>, drop\.(?: Loss scale adjust to <scale>)?"),
        ),
    ),
    Format(
        "mindocr",
        (r"epoch: \[<n>(?:/<n>)?\](?: step: \[<n>/<n>\], loss:|, loss: <n>, epoch time)", r"Performance: \{"),
        (Rule(r"Steps per epoch: <per_epoch>", is_header=True),),
    ),
    Format(
        "mindformers",
        (r"Epoch:\[ <n>/ <n>\], step:\[", r"Eval result: \{"),
        (Rule(r"Error: (?=.{0,300}?\b(?i:nan|inf)\b).{0,600}?terminate training", gave_up=NON_FINITE),),
    ),
    Format(
        "lossmonitor",
        (r"epoch: <n>,? step: <n>, loss is", r"Eval result: epoch"),
        (
            Rule(
                r"Error: (?:(?:In )?epoch: <epoch>,? step: <step>[.,]? )?(?:Invalid loss|loss is NAN or INF)",
                gave_up=NON_FINITE,
            ),
        ),
    ),
    Format(
        "modelzoo",
        (
            r"epoch: \[<n>/<n>\] (?:step: \[<n>/<n>\], (?:lr:|loss is)|loss: <n>, epoch time)",
            r"epoch\[<n>(?:/<n>)?\], iter\[",
            r"epoch: <n>,? step: <n>(?: ,)? \w{1,30}_loss:",
            r"epoch: <n>, \w{1,40}: <n>, eval_cost",
        ),
        (
            Rule(
                r"epoch: <epoch>, (?:current epoch percent: <n>, )?step: <step>, outputs are [(\[]?"
                + f"{_TENSOR}<loss>{_TENSOR_END}(?:, {_TENSOR}<overflows>{_TENSOR_END}(?:, {_TENSOR}<scale>)?)?"
            ),
        ),
    ),
    Format("modelzoo", (r"epoch: \[ <n>/ <n>\], step:\[ <n>/ <n>\], loss:\[",), counts_from=0),
    Format(
        "megatron",
        (r"iteration <n>/ <n> \|", r"validation (?:loss|results) at [^|]{1,80}\|"),
        (Rule(r"found (?:NaN|Inf) in local (?:forward loss|grad norm)", gave_up=NON_FINITE),),
        omits_nan=True,
    ),
    Format(
        "huggingface",
        (r"\{['\"](?:loss['\"](?=[^{}]{0,1500}['\"](?:epoch|learning_rate))|eval_)",),
        steps_from_bar=True,
    ),
    Format(
        "timm",
        (r"Train: <n> \[ <n>/<n> \(", r"Test (?:\(EMA\))?: \[ <n>/<n>\] (?:Time|Loss):"),
        (Rule(r"Scheduled epochs: <epochs>", is_header=True),),
        counts_from=0,
    ),
    Format(
        "mmengine",
        (r"(?:Epoch|Iter)(?:\((?:train|val|test)\) \[| (?:\[<n>\])?\[ <n>/<n>\] lr:)",),
        (Rule(r"max(?:_epochs=|: (?=<n> epochs))<epochs>", is_header=True),),
    ),
    Format("caffe", (r"Iteration <n>(?: \([^)]{1,80}iters\))?, loss =", r"Test net output"), _CAFFE_RULES),
    Format(
        "nvcaffe",
        (r"Iteration <n> \([^)]{1,80}\), (?:<n>/<n>ep, )?loss =",),
        (Rule(r"Iteration <n>, lr = <n>, m = [^I]{1,80}?gs = <scale>"), *_CAFFE_RULES),
    ),
    Format(
        "mxnet",
        (
            r"Epoch\[<n>\] (?:Batch \[|Train-|Validation-|Time cost=)",
            r"\[Epoch <n>\] (?:\w{1,12}: )?(?!loss=)[\w-]{1,40}=",
        ),
        counts_from=0,
    ),
    Format(
        "apex",
        (r"Epoch: \[<n>\]\[ <n>/<n>\] (?:Time[^\[]{1,200}?)?Loss <n>", r"\* (?:Prec|Acc)@\d{1,2} <n>"),
        (Rule(r"Gradient overflow<overflow>\. Skipping step, (?:loss scaler <n> )?reducing loss scale to <scale>"),),
        counts_from=0,
        prints_overflows=True,
    ),
    Format(
        "torch_npu",
        rules=(
            Rule(r"Gradient overflow<overflow>\. Skipping step"),
            Rule(r"Loss scaler reducing loss scale to <scale>"),
        ),
    ),
    Format(
        "deepspeed",
        (r"steps: <n> loss: <n> iter time",),
        (
            Rule(
                r"(?:OVERFLOW!|overflow!|Overflow detected\.)<overflow> (?:Rank <n> )?Skipping step\."
                r"(?: Attempted loss scale: (?:<n>, reducing to )?<scale>)?"
            ),
            Rule(r"Current loss scale already at minimum", gave_up=SCALE_COLLAPSE),
        ),
        wraps="huggingface",
    ),
    GENERIC,
)
FORMAT_NAMES = tuple(dict.fromkeys(format.name for format in FORMATS if format.is_known))

_ON = r"['\"]?[\x20.:=]{1,60}(?:True|true)\b"
_DTYPE = r"(?:dtype|precision)['\"]?[\x20.:='\"]{1,60}(?:torch\.|mstype\.)?"
NOTICES = (
    Rule(rf"\b(?:bf16|bfloat16){_ON}|{_DTYPE}(?i:bf16|bfloat16)|--bf16(?![_=]|\x20[Ff])", topic="bf16"),
    Rule(rf"\b(?:fp16|float16){_ON}|{_DTYPE}(?i:fp16|float16)|--fp16(?![_=]|\x20[Ff])", topic="fp16"),
    Rule(
        r"(?:^|:\x20)[\w.]{1,60}(?:Error|Exception):\x20(?!\0)|Segmentation fault|\bKilled$|CANCELLED AT", topic="crash"
    ),
    Rule(
        r"(?i:grad\w{0,5}(?:.norm)? (?:is|are) (?:not finite|nan)|(?:non-?finite|nan) (?:in )?grad(?!\w*[:=]))",
        topic="nan-gradient",
    ),
    Rule(r"autograd kernel was not registered", topic="no-gradient"),
    Rule(r"[:=](?<!oss.)(?<!orm.)(?<!oss['\"].)(?<!orm['\"].) (?:nan|NaN)\b", topic="nan"),
)
