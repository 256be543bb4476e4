"""Does the probe rank a true culprit in its top three? `python -m benchmarks.probe.culprits [PART OF A NAME]`

Nothing is labelled. A case counts as a failure if fp16 ends at over twice the fp32 loss, and a module as a true
culprit if pinning it alone ends below that.
"""

import sys

import mindspore as ms
import torch

from benchmarks.probe import mindspore_cases, torch_cases
from benchmarks.probe.case import run

TOP = 3


def main(wanted: str = "") -> None:
    torch.set_num_threads(1)
    ms.runtime.launch_blocking()
    ms.device_context.cpu.op_tuning.threads_num(1)
    print("| Failure | Framework | Loss in fp32 | In fp16 | Candidates | Culprit | Its rank | Loss with it pinned |")
    print("|" + " --- |" * 8)
    failures = found = 0
    for case in (case for case in [*torch_cases.CASES, *mindspore_cases.CASES] if wanted in case.name):
        exact, half = run(case, amp_level="O0"), run(case, probe=True)
        row = f"| {case.name} | {case.framework} | {exact.loss:.2g} | {half.loss:.2g} | {len(half.ranking)} |"
        if half.loss <= 2 * exact.loss:
            print(row, "it does not fail | | |")
            continue
        failures += 1
        for rank, suspect in enumerate(half.ranking[:TOP], start=1):
            pinned = run(case, fp32_ops=[suspect["name"]])
            if pinned.loss <= 2 * exact.loss and suspect["score"] > 0:  # not by the luck of the model's order
                print(row, f"`{suspect['name']}` | {rank} | {pinned.loss:.2g} |", flush=True)
                found += 1
                break
        else:
            print(row, f"none of {[suspect['name'] for suspect in half.ranking[:TOP]]} | | |")
    print(f"\nA true culprit is in the top {TOP} for {found} of {failures} failures.")


if __name__ == "__main__":
    main(*sys.argv[1:])
