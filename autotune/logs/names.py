"""What the name beside a number says of it, in a log's line, a table's header or a tracker's tag."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Iterable, Sequence
from functools import lru_cache
from itertools import pairwise, product
from typing import Literal, cast

from autotune.core.reference import Mode

_Count = Literal["step", "steps", "epoch", "epochs"]
Role = Literal[_Count, "loss", "score", "scale", "overflows", "norm", "lr", "reward", "other", "unknown"]
Phase = Literal["train", "val", "dev", "test", "result"]  # a "result" may be of either
EVALUATED = ("val", "dev", "test")

PHASE_WORDS = (
    r"(?P<train>train(?:ing)?)|(?P<test>test(?:ing)?)|(?P<dev>dev)"
    r"|val(?:i|id(?:at(?:e|ion|ing))?)?|eval(?:uat(?:e|ion|ing))?|cv|hold.?out|held.?out"
)
_PHASE = re.compile(rf"\b(?:{PHASE_WORDS})\b")
_CHINESE = {
    "ema": "滑动平均",
    "loss": "损失",
    "accuracy": "准确率|正确率|精度",
    "lr": "学习率",
    "train": "训练",
    "val": "验证",
    "test": "测试",
    "step": "迭代|步数|次数",
    "epoch": "轮次?",
}
_WORD_BREAK = re.compile(
    r"[\W_]+|(?<=[a-z]{2})(?=[A-Z][a-z])|(?<=[A-Z])(?=Loss)|(?i:(?<=train)|(?<=val)|(?<=test))(?=(?i:loss|acc))"
)
_LOSS = "loss|ppl|perplexity"
# Metrics by their whole words, with the way in which they improve. A paper would report an earlier row first.
_METRICS: tuple[tuple[str, Mode], ...] = (
    (r"(?:top|acc|prec) ?1", "max"),
    (r"map ?(?:0 )?50? (?:0 )?95", "max"),
    (r"m?ap|miou|m?dice", "max"),
    (r"hmean|m?f ?score|f measure|f1", "max"),
    (r"[am]?acc(?:uracy)?|iou|psnr|ssim|(?:sacre)?bleu|rouge\w*|(?:roc)?auc|auroc|pearson|spearmanr?", "max"),
    (r"matthews|exact match|mrr|ndcg", "max"),
    (r"[wce]er|err(?:or)?|mae|[sw]?mape|n?rmse|rmsle|fid|nme|epe|abs rel|hd95|hausdorff|mpjpe|brier", "min"),
    (r"score", "max"),
    (_LOSS, "min"),
    (r"top|prec(?:ision)?|recall|ar|meteor|cider|mcc|pesq|stoi|n?sdr|pck|cmc|r2", "max"),
    (r"lpips|bp[bcd]", "min"),
)
# One measure in one unit, as mindcv, timm, apex and timm's summary.csv name it.
_SYNONYMS = (("Top_1_Accuracy", "Acc@1", "Prec@1", "eval_top1"), ("Top_5_Accuracy", "Acc@5", "Prec@5", "eval_top5"))
_LOSS_SYNONYMS = "mse|nll|b?ce|xent|cross ?entropy"  # each is the loss in one job and the score in another
_SCORE = rf"\b(?:{'|'.join(words for words, _ in _METRICS).replace('loss|', '')})\d*\b"
_NOT_A_MEASURE = (
    r"\b(?:time|runtime|eta|elapsed|duration|speed|throughput|[fi]ps|mem|memory|s|ms|secs?|seconds?|samples|examples"
    r"|images|instances|tokens|size|len|length|weights?|ratio|split|seed|num|count|copypaste|std|clip|type|code|k|p"
    r"|gamma|alpha|beta|eps|margin|\w+(?<!train)(?<!avg)(?<!total) cost)$"
    r"|\b(?:coeff?|factor|lambda|thr|thres|thresh|thresholds?|interval|freq|every|patience)\b[^\t]*$"
    r"|\b(?:d|disc|discriminator) acc\w*$"
)
_PART = r"^(?:box|obj|cls)$|(?:^|\t)[lgd]\x20[a-z]\w*[^\t]*$"  # a detector's, l_pix, and a GAN's G_L1 and D_real
_COUNTER = r"(?:(?:train|training|trainer|global|current|cur|num|total) )*"
_STEP = r"(?:steps?|iters?|iterations?|itr?|updates?|(?:mini)?batch)"
_TO_THE_END = r"[^\t]*(?:\t(?:\w|\d+|value|avg|mean|total|sum|all|rate|train\w*|val\w*|test))?$"  # not in a sentence
# The first that fits is the role. All but the last of a name's words are set apart by a tab.
_ROLES: tuple[tuple[Role, str], ...] = (
    ("scale", r"\b(?:loss|grad|amp|cur) ?scal(?:e|er|ing)(?: value)?$"),
    ("overflows", r"\boverflow(?: cond)?$|\bskipped iterations$"),
    ("norm", r"\b(?:grad|gradient|global|total|g) ?norm$|^(?:norm|grad)$"),
    ("lr", r"\blr$|\blearning rate$"),
    ("reward", r"\brewards?(?: mean)?$|\brew mean$|\b(?:avg|average|mean|episod\w+) return$"),
    ("epochs", r"\b(?:total|max|num) epochs?$"),
    ("steps", r"^(?:total|max) (?:steps|iters|iterations)$"),
    ("other", rf"\b(?:per|nan|warmup|accumulation|max) (?:{_STEP}|epoch)$(?<!step max steps)|{_NOT_A_MEASURE}"),
    ("loss", rf"\bloss(?:es)?\b(?!.*\bppl$){_TO_THE_END}"),
    ("epoch", rf"(?:^|\t){_COUNTER}(?:epochs?|ep|episode)$"),
    ("step", rf"(?:^|\t){_COUNTER}{_STEP}(?: idx| id| num| max steps)?$"),
    ("score", _SCORE + _TO_THE_END),
    ("loss", rf"(?:\bloss\d|\w\wloss\b)[^\t]*$|\b(?:cost|objective|criterion|{_LOSS_SYNONYMS})$"),
    ("loss", _PART),
    ("other", r"\btime\b|\bsteps$"),
)
_WHOLE_LOSSES = (  # the likeliest first: a "total" may also be a running sum
    re.compile(r"(?:(?:train|training|lm|loss|step|batch|iter|value|current) ?)+"),
    re.compile(r"(?:(?:train|training|loss|total|tot|all|overall|sum|step) ?)+"),
    re.compile(r"(?:(?:train|training|loss|total|avg|average|mean|running|smooth|smoothed|reduced|epoch|batch) ?)+"),
)
_ANOTHER_MEASURE = re.compile(r"\b(?:target|goal|expected|required|baseline|reference|top\d*|class|ema|teacher|grad)\b")
_OPPONENT = r"(?:[gd]\d?|gen(?:erator)?|disc?|discrim\w*|gan|critic|actor|policy|pg)"
_ADVERSARIAL = re.compile(rf"\b{_OPPONENT} loss|\bloss {_OPPONENT}\b|^[gd] ")
_AVERAGES = r"ema|swa|polyak|shadow|averaged|(?:avg|average) (?:model|weights)|moving average"
AVERAGE = re.compile(rf"\b(?:{_AVERAGES})\b(?! (?:decay|rate|momentum|false|off|none))")
_ACCURACY = re.compile(r"\b(?:(?:top|acc|prec) ?1\b(?: acc\w*)?|accuracy)")
WHOLE_LOSS, LOSS_PART, LOSS_SYNONYM = 2, 1, 0
_CLEAR_CHANGE = 0.05  # of its size: a good run's score may slip by less, as when a trained model is quantised
_CAPITAL = re.compile(r"(?=[A-Z])(?<=[a-z])")
_BEST = re.compile(
    r"(?<![a-z])(?<!new )(?:best|highest|lowest)(?![a-z]|[\w-]{0,40}(?:\.[a-z]|/\w+[./]))"  # but not in a path
    r"|(?<![a-z\d\0])(?<![\d\0] )(?:max|min)(?:imum)?(?=[ _](?!step|iter|epoch)[a-z])",
)
_ANY_VALUE = re.compile(r"\0|(?<![\w@.-])(?<!top )-?\d|\b(?:true|false|none|inf)\b")
_ABOUT_A_RECORD = re.compile(
    r"(?: so far)?(?:\W{1,3}(?:at )?(?:epoch|step|iter|model|check|result|metric)|[:\]] ?[a-z])"
)
_SCORES_A_MODEL = re.compile(r"\b(?:test(?:ing)?|evaluat(?:e|ing|ion)|load(?:ed|ing)?|using|with)\b")


@lru_cache(maxsize=4096)
def words_of(name: str) -> str:
    """A name in lower-case words: `val/TopAcc@1` is `val top acc 1`."""
    for english, chinese in _CHINESE.items():
        name = re.sub(chinese, f" {english} ", name)
    return " ".join(_WORD_BREAK.sub(" ", name).lower().split())


@lru_cache(maxsize=4096)
def role_of(name: str) -> Role:
    *before, last = re.sub(r"\s?\([^()]*\)$", "", name).split() or [""]  # A unit or a remark is left out.
    words = f"{words_of(' '.join(before))}\t{words_of(last)}".strip()
    return next((role for role, pattern in _ROLES if re.search(pattern.replace(" ", r"\s"), words)), "unknown")


@lru_cache(maxsize=4096)
def phase_of(name: str) -> Phase | None:
    found = _PHASE.search(words_of(name))
    return None if found is None else cast(Phase, found.lastgroup or "val")


def is_named(name: str, wanted: str | None) -> bool:
    """Whether it is the wanted name, apart from case, punctuation and a prefix such as `val_`."""
    words, own = f" {words_of(name)}", f" {words_of(wanted or '')}"
    return own != " " and words.endswith(own) and not _ANOTHER_MEASURE.search(words.removesuffix(own))


def raw_name(name: str) -> str:
    """The name of an averaged model's score, less the word that says so: `ema_acc` and `acc (EMA)` are `acc`."""
    word = rf"(?<![a-z])\(?(?:{_AVERAGES.replace(' ', '[ _]')})\)?(?![a-z])"
    return re.sub(rf"(?i)[ _/-]?{word}$|{word}[ _/-]?", "", name) or name


def is_same_measure(name: str, phase: Phase | None, wanted: str) -> bool:
    """Whether the names differ only in a spelling, or in a word for the data that just one of them has."""
    one, other = (_ACCURACY.sub("acc", _PHASE.sub("", words_of(each))).split() for each in (name, wanted))
    return one == other and (phase not in EVALUATED or phase_of(wanted) in (None, phase))


def names_of(metric: str | None) -> tuple[str, ...]:
    """This name, and those that other stacks give the same metric."""
    if not metric:
        return ()
    others = [name for names in _SYNONYMS if metric in names for name in names]
    others.append(re.sub("^eval/", "eval_", metric))  # Hugging Face, in TensorBoard and on the console
    return tuple(dict.fromkeys([metric, *others]))


def is_best_so_far(before: str) -> bool:
    """Whether the text before a number calls it the best of the run, which the latest may not be.

    A "new best" is the latest, and so is the score of "the best model" when that is being tested.
    """
    before = _CAPITAL.sub("_", before[-200:]).lower()
    *_, best = None, *_BEST.finditer(before)
    if best is None:
        return False
    rest = before[best.end() :]
    if re.search(r"\w.*[|;)]|\b(?:current|last|latest|now)\b", re.sub(r"\(\w*\)", "", rest)):
        return False
    if re.match(r"[ _-](?:model|checkpoint|ckpt|weights)", rest) and _SCORES_A_MODEL.search(before[: best.start()]):
        return False
    return not _ANY_VALUE.search(rest) or bool(_ABOUT_A_RECORD.match(rest))


def choose_loss(names: Sequence[str]) -> tuple[list[int], int]:
    """Picks the index of the whole loss, or those of the parts to add up, and says which kind it picked."""
    words = [words_of(name) for name in names]
    shared = {word for name in words[1:2] for word in name.split() if all(word in each.split() for each in words)}
    own = [" ".join(word for word in name.split() if word == "loss" or word not in shared) for name in words]
    for candidates, pattern in product((words, own), _WHOLE_LOSSES):  # of `loss_G` and `loss_G_l1`, `loss` is left
        if whole := [index for index, name in enumerate(candidates) if pattern.fullmatch(name)]:
            return whole[:1], WHOLE_LOSS
    if len(whole := [index for index, name in enumerate(names) if name.lower().endswith("/loss")]) == 1 < len(names):
        return whole, WHOLE_LOSS  # `actor/loss`, beside `actor/kl_loss`
    parts = [index for index, name in enumerate(words) if re.search(f"loss|{_PART}", name)]
    return (parts, LOSS_PART) if parts else ([0] if names else [], LOSS_SYNONYM)


def is_adversarial(loss: str) -> bool:
    """Whether the loss is a GAN's or a policy's, which need not fall as the model learns."""
    return bool(_ADVERSARIAL.search(words_of(loss)))


def _has(words: str, pattern: str) -> bool:
    return bool(re.search(rf"\b(?:{pattern})\d*\b", words))


def main_metric(names: Collection[str]) -> str | None:
    """The metric that a paper would report: mIoU before pixel accuracy, and any score before a loss."""

    def rank(name: str) -> tuple[int, bool, bool]:
        words = "loss" if role_of(name) == "loss" else words_of(name)
        order = next((index for index, row in enumerate(_METRICS) if _has(words, row[0])), len(_METRICS))
        return order, phase_of(name) not in EVALUATED, f"val/{name}" in names

    return min(names, key=rank, default=None)


def named_mode(metric: str) -> Mode | None:
    """Which way is better, going by the name. A word for an error decides, as in `top1_error` and `dice_loss`."""
    words = words_of(metric)
    modes = {mode for pattern, mode in (*_METRICS, (rf"\w*loss|{_LOSS_SYNONYMS}", "min")) if _has(words, pattern)}
    return None if _has(words, "neg(?:ative)?") else "min" if "min" in modes else "max" if modes else None


def shown_mode(metric: str, values: Iterable[float]) -> Mode | None:
    """Which way a good run's scores clearly moved, if they did. Where this gives an answer, it outranks the name."""
    first, *later = [value for value in values if math.isfinite(value)] or [0.0]
    if not later:
        return None
    change = later[-1] - first
    gains = [math.copysign(1, change) * (value - first) for value in later]
    setback = max((before - after for before, after in pairwise([0.0, *gains])), default=0.0)
    if min(gains[len(gains) // 2 :]) <= max(0.0, setback / 2) or min(gains) < -abs(change) / 4:
        return None  # It only wandered, or it improved and then overfitted.
    mode: Mode = "max" if change > 0 else "min"
    if named_mode(metric) in (mode, None):
        return mode
    may_overfit = _has(words_of(metric), _LOSS) and first > 0
    return None if may_overfit or len(later) < 2 or abs(change) < _CLEAR_CHANGE * abs(first) else mode
