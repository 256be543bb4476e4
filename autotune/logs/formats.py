"""Every log format that we know, each after its project's print statements, old and new.

To add one, add it to FORMATS. `rules.py` explains the patterns. Where two rules match at one place, the earlier wins.
"""

from __future__ import annotations

from autotune.logs.rules import NAME, WRAPPER, Format, Rule
from autotune.values.findings import NON_FINITE, SCALE_COLLAPSE

_DICT = r"\{(?P<pairs>[^{}\n]{1,1900}(?:\{[^{}\n]{0,1900})?)\}"
_TENSOR = r"(?:Tensor\(shape=\[1?\], dtype=\w{1,10}, (?:value= )?)?\[? "
_TENSOR_END = r" \]?\)?"

# MindSpore's scripts mix these callbacks freely.
_MINDSPORE_RESULTS = (
    Rule(r"Eval result: epoch <epoch>, metrics: " + _DICT),
    Rule(r"epoch: <epoch>, (?=(?i:acc|top|map|miou|auc|f1)|.{1,70}eval_cost)(?P<name>\w{1,40}): <value>", weak=True),
    Rule(r"result: " + _DICT, weak=True),
    Rule(r"Performance: " + _DICT, weak=True),
    Rule(r"epoch time: <lapse> ms", weak=True),
)

_CAFFE = (
    Rule(r"Iteration <step>, loss = <loss>"),
    Rule(r"Iteration <step>, Testing net"),
    Rule(r"Test net output (?:mAP )?#\d{1,4}: (?P<name>\S{1,80}) = <value>"),
    Rule(r"max_iter: <total>", header=True),
)

# One `name: value |`. The head of the next record has a slash, so this cannot run into it in a pasted log.
_COLUMN = r"[^|:\n]{1,70}:[^|/\n]{1,40}\|"
_ITERATION = r"iteration <step>/ <total> \|"
_GLUON_RESULTS = r"(?P<pairs>(?:(?!loss=)[^\W\d][\w-]{0,40}=<n>,? ){1,8})"


def _later_column(text: str) -> str:
    return rf"(?:(?:{_COLUMN}){{0,16}}? {text} \|)?"


FORMATS = (
    Format(
        "mindcv",
        (
            Rule(r"Epoch: \[ <epoch>/ <epochs>\], batch: \[ <step>/ <per_epoch>\], loss: <loss>"),
            Rule(r"Epoch: <epoch>, batch: \[ <step>/ <per_epoch>\], loss: <loss>"),
            Rule(r"Validation (?=Top_\d)(?P<pairs>(?:\w{1,40}: <n>%?,? ){1,12})"),
            Rule(r"Validation\x20(?P<pairs>(?:\w{1,40}: <n>%?,? ){1,12})", weak=True),
        ),
    ),
    Format(
        "mindyolo",
        (
            Rule(r"Epoch <epoch>/<epochs>, Step <step>/<per_epoch>, (?:imgsize \([^)\n]{1,30}\), )?loss: <loss>"),
            Rule(r"Epoch <epoch>/\d{1,9}, (?P<name>eval accuracy): <value>"),
            Rule(r"overflow, (?:still update, |drop step, )?loss scale adjust to<overflow> <scale>"),
            Rule(r"this step grad overflow<overflow>, drop\.(?: Loss scale adjust to <scale>)?"),
        ),
        prints_overflows=True,
    ),
    Format(
        "mindocr",
        (
            Rule(r"epoch: \[<epoch>/<epochs>\] step: \[<step>/<per_epoch>\], loss: <loss>(?:, overflow: <overflows>)?"),
            Rule(r"epoch: \[<epoch>(?:/<epochs>)?\], loss: <loss>, epoch time", epoch_mean=True),
            Rule(r"Performance: " + _DICT),
            Rule(r"Steps per epoch: <per_epoch>", header=True),
        ),
    ),
    Format(
        "mindformers",
        (
            Rule(
                r"Epoch:\[ <epoch>/ <epochs>\], step:\[ <step>/ <per_epoch>\], loss: \[? <loss>"
                r"(?:[^{:\n]{0,60}(?::[^{:\n]{0,200}){0,10}?overflow cond: \[? <overflows>\]?"
                r"(?:, loss_scale: \[?<scale>)?)?"
            ),
            Rule(r"Eval result: " + _DICT),
            Rule(r"Error: (?=.{0,300}?\b(?i:nan|inf)\b).{0,600}?terminate training", anywhere=True, gave_up=NON_FINITE),
        ),
    ),
    Format(
        "lossmonitor",
        (
            Rule(r"epoch: <epoch>,? step: <step>, loss is \(?" + _TENSOR + "<loss>"),
            Rule(
                r"Error: (?:(?:In )?epoch: <epoch>,? step: <step>[.,] )?(?:Invalid loss|loss is NAN or INF)",
                anywhere=True,
                gave_up=NON_FINITE,
            ),
            *_MINDSPORE_RESULTS,
        ),
    ),
    Format(
        "modelzoo",
        (
            Rule(r"epoch: \[<epoch>/<epochs>\] step: \[<step>/<per_epoch>\], lr: <n>, loss: <loss>"),
            Rule(r"epoch: \[<epoch>/<epochs>\] loss: <loss>, epoch time", epoch_mean=True),
            Rule(
                r"epoch: <epoch>(?:\.0)?, (?:current epoch percent: <n>, )?step: <step>, outputs are [(\[]?"
                + f"{_TENSOR}<loss>{_TENSOR_END}(?:, {_TENSOR}<overflows>{_TENSOR_END}(?:, {_TENSOR}<scale>)?)?"
            ),
            Rule(r"epoch\[<epoch>\], iter\[<step>\], loss: <loss>"),
            Rule(r"epoch: \[ <epoch>/ <epochs>\], step:\[ <step>/ <per_epoch>\], loss:\[ <loss>/", counts_from=0),
            Rule(r"epoch: <epoch> step: <step>(?: ,)? (?:\w{1,30}_loss: <n>, ){0,12}total_loss: <loss>"),
            Rule(r"epoch: <epoch>, (?P<name>\w{1,40}): <value>, eval_cost"),
            *_MINDSPORE_RESULTS,
        ),
    ),
    Format(
        "megatron",
        (
            Rule(_ITERATION + r" elapsed time per iteration \(ms\): <n> \| learning rate <n> \| lm.loss <loss>"),
            # A mean that is NaN is left out of the line, although no step was skipped.
            Rule(
                rf"{_ITERATION}(?:(?! (?:lm.)?loss:){_COLUMN}){{0,16}}? grad norm: nan \|"
                rf"(?:{_COLUMN}){{0,6}}? number of skipped iterations: 0 \|",
                gave_up=NON_FINITE,
            ),
            Rule(
                _ITERATION
                + f"(?={_COLUMN})"
                + _later_column(r"(?:lm.)?loss: <loss>")
                + _later_column(r"loss.scale: <scale>")
                + _later_column(r"number of skipped iterations: <overflows>")
            ),
            Rule(rf"validation (?:loss|results) at [^|\n]{{1,80}}\|(?P<pairs>(?:{_COLUMN}){{1,12}})"),
            Rule(r"found (?:NaN|Inf) in local (?:forward loss|grad norm)", anywhere=True, gave_up=NON_FINITE),
        ),
    ),
    Format(
        "huggingface",
        (
            Rule(
                r"\{['\"]loss['\"]: ['\"]?" + WRAPPER + r"<loss>(?:[^{}\n]{0,1500}?epoch['\"]: ['\"]?<fraction>)?"
                r"(?:[^}\n]{0,80}?max_steps': '<step>/<total>)?"
            ),
            Rule(r"\{(?=['\"]eval_)(?P<pairs>[^{}\n]{1,1900})\}"),
            Rule(r"\x20\x20(?P<name>eval_\w{1,60}) \x20=\x20 <value>", weak=True),
            # Bars that have a title count something else: files, shards, examples.
            Rule(
                r"%\|(?<![a-z)]:.{4}%\|)[^|\n]{0,300}\| <bar>/<total> "
                r"\[(?P<elapsed>\d{1,5}(?::\d\d){1,2})<[^,\n]{1,20}, (?P<rate>\?it/s|<n>(?:it/s|s/it))"
            ),
        ),
    ),
    Format(
        "timm",
        (
            Rule(r"Train: <epoch> \[ <step>/<per_epoch> \( \d{1,3}%\)\] Loss: <loss>", counts_from=0),
            Rule(
                r"Test (?P<suffix>\(EMA\))?: \[ (?P<last>\d{1,9})/(?P=last)\] "
                r"(?P<pairs>(?:[\w@]{1,20}: <n> \( <n>\) ){2,8})"
            ),
            Rule(r"Scheduled epochs: <epochs>", header=True),
        ),
    ),
    Format(
        "mmengine",
        (
            Rule(r"Epoch(?:\(train\))? \[<epoch>\]\[ <step>/<per_epoch>\][^\[\n]{1,1200}?[\x20\t\xa0]loss: <loss>"),
            Rule(r"Iter(?:\(train\))? \[ <step>/<total>\][^\[\n]{1,1200}?[\x20\t\xa0]loss: <loss>"),
            *(
                Rule(
                    unit + r"\((?:val|test)\) (?:\[\d{1,9}\])?\[ (?P<last>\d{1,9})(?:/(?P=last))?\] (?!eta:)"
                    rf"(?P<pairs>(?:{NAME}:(?:(?<=copypaste:)[-\d.\x20]{{1,90}},| <n>,?) ){{1,60}})"
                )
                for unit in ("Epoch", "Iter")
            ),
            Rule(r"max(?:_epochs=|: (?=\d{1,9} epochs))<epochs>", header=True),
        ),
    ),
    Format("caffe", (Rule(r"Iteration <step> \([^)\n]{1,80}iters\), loss = <loss>"), *_CAFFE)),
    Format(
        "nvcaffe",
        (
            Rule(r"Iteration <step> \([^)\n]{1,80}\), (?:[\d./]{1,20}ep, )?loss = <loss>"),
            Rule(r", gs = <scale>", weak=True),
            *_CAFFE,
        ),
    ),
    Format(
        "mxnet",
        (
            Rule(r"Epoch\[<epoch>\] (?P<name>Validation-[\w-]{1,60})=<value>", counts_from=0),
            Rule(
                r"Epoch\[<epoch>\] Batch \[(?:\d{1,9}-)?<step>\] Speed: <n> samples/sec "
                r"(?:[\w-]{1,40}=<n>,? ){0,6}?(?:Train-)?(?:cross-entropy|nll-loss|loss)[=:] <loss>",
                counts_from=0,
            ),
            Rule(r"Epoch\[<epoch>\] Train-(?:cross-entropy|nll-loss|loss)=<loss>", counts_from=0, epoch_mean=True),
            Rule(r"Epoch\[\d{1,9}\] Time cost="),
            Rule(rf"\[Epoch <epoch>\] {_GLUON_RESULTS}loss=<loss>", counts_from=0),
            Rule(rf"\[Epoch <epoch>\] (?:[Vv]alidation: )?{_GLUON_RESULTS}", counts_from=0),
        ),
    ),
    Format(
        "apex",
        (
            Rule(r"Epoch: \[<epoch>\]\[ <step>/<per_epoch>\] (?:Time[^\[\n]{1,200}?)?Loss <loss>", counts_from=0),
            Rule(r"\* (?P<pairs>(?:(?:Prec|Acc)@\d{1,2} <n> ){1,4})"),
            Rule(
                r"Gradient overflow<overflow>\. Skipping step, (?:loss scaler \d{1,4} )?reducing loss scale to <scale>",
                anywhere=True,
            ),
        ),
        prints_overflows=True,
    ),
    Format(
        "torch_npu",
        (
            Rule(r"Gradient overflow<overflow>\. Skipping step", anywhere=True),
            Rule(r"Loss scaler reducing loss scale to <scale>", anywhere=True),
        ),
    ),
    Format(
        "deepspeed",
        (
            Rule(r"steps: <step> loss: <loss> iter time"),
            *(
                Rule(
                    word + r"<overflow> (?:Rank \d{1,6} )?Skipping step\."
                    r"(?: Attempted loss scale: (?:<n>, reducing to )?<scale>)?",
                    anywhere=True,
                )
                for word in ("OVERFLOW!", "overflow!", r"Overflow detected\.")
            ),
            Rule(r"Current loss scale already at minimum", anywhere=True, gave_up=SCALE_COLLAPSE),
        ),
        wraps="huggingface",
    ),
)

FORMAT_NAMES = tuple(known.name for known in FORMATS)
