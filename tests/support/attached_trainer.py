"""Stands in for a framework's hooks: it trains nothing, and writes the lines that they would.

It needs `attention` in fp32 and prints no loss. Its one argument is JSON that makes it misbehave.
"""

import json
import math
import os
import random
import sys
import time

options = json.loads(sys.argv[1]) if sys.argv[1:] else {}
request = json.loads(os.environ["AUTOTUNE_ATTACH"])
knobs = request.get("knobs", {})
pins = knobs.get("fp32_ops", [])
modules = {"attention": "Attention", "head": "Linear"}
noise = random.Random(knobs.get("seed", 0))


def write(**record):
    with open(os.environ["AUTOTUNE_EVENTS"], "a") as file:  # noqa: PTH123
        print(json.dumps(record), file=file)


write(attached={"pid": os.getpid(), "framework": "torch"})
if unknown := set(pins) - set(modules):
    write(error={"knob": "fp32_ops", "message": f"fp32_ops: {unknown.pop()!r} matches no module. Nearest: attention"})
    sys.exit(1)
is_cured = "attention" in pins or knobs.get("amp_level") == "O0"
if options.get("gives_up") and not is_cured:
    sys.exit("Loss is nan, stopping training")
start = {"amp_level": "O1", "fp32_ops": [], "loss_scale": "dynamic", "lr_factor": 1, "warmup": 0}
write(observed={"framework": "torch", "start": start, "levels": ["O0", "O1"], "amp_dtype": "fp16"})
if unsupported := options.get("unsupported"):
    write(unsupported={"knobs": unsupported, "reason": "the model is compiled"})
elif os.environ.get("AUTOTUNE_PROBE") or request.get("mode") == "probe":
    ranking = [{"name": "attention", "score": 5, "evidence": "it overflows"}, {"name": "head", "score": 0}]
    ranking = [{**each, "module": each["name"], "module_class": modules[each["name"]]} for each in ranking]
    counts = dict.fromkeys(("step", "updates"), request.get("updates", 4))
    write(probe={"ranking": ranking, "faulty": ["attention"], **counts, **options.get("probe", {})})

not_applied = {knob: "the script undid it" for knob in options.get("ignores", ()) if knob in knobs}
for step in range(1, options.get("steps", 60) + 1):
    if step == options.get("detaches"):
        write(detached={"reason": "KeyError() at hooks.py:1"})
    loss = (0.3 + 2 * 0.9**step) * noise.gauss(1, 0.02) if is_cured or step < 10 else math.nan
    if step < options.get("detaches", math.inf):
        if step <= 2:
            proof = {"step": step, "pins": dict.fromkeys(pins, "float32"), "weights": str(knobs.get("seed", 0))}
            write(in_force={**proof, "not_applied": not_applied})
        write(step=step, loss=loss, overflows=step % 2, loss_scale=1024, time=time.time())
    if step % 10 == 0 and "prints" in options:
        length = f"/{options['announces']}" if "announces" in options else ""
        print(f"step {step * options.get('accumulates', 1)}{length} loss {loss * options['prints']:.4f}")
    if step == request.get("updates"):
        write(ended={"updates": step})
        break
    time.sleep(options.get("pace", 0))
print(f"acc {(0.9 if is_cured else 0.5) + noise.gauss(0, 0.002):.5f}")
