"""Probes public architectures that train well in half precision, on which any suspect is a false alarm.

    python -m benchmarks.probe.sound [--half-weights] [--bf16] [NAME ...]

A name is a model type of transformers, built small; `timm:` and a model of timm; or `hub:` and a pretrained model.
"""

import argparse
import json
import os
import tempfile
from pathlib import Path

import torch
from autotune_kit._probe.torch import TorchProbe

from benchmarks.probe import quick_products  # noqa: F401

NAMES = """
    bert gpt2 t5 llama vit mixtral timm:resnet18 timm:mobilenetv3_small_050 timm:convnext_atto timm:vit_tiny_patch16_224
    roberta albert bart opt gpt_neox qwen2 gemma2 deberta-v2 hub:distilbert/distilgpt2
    hub:distilbert/distilbert-base-uncased timm:tinynet_e timm:regnetx_002 timm:lcnet_035 timm:mixer_s32_224
    timm:poolformer_s12
"""
SMALL = {
    "hidden_size": 64,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "intermediate_size": 128,
    "image_size": 32,
    "patch_size": 8,
    **dict.fromkeys(["d_ff", "ffn_dim", "encoder_ffn_dim", "decoder_ffn_dim"], 128),
    **dict.fromkeys(["decoder_layers", "num_decoder_layers", "decoder_attention_heads"], 4),
    "word_embed_proj_dim": 64,
}
BATCH, WORDS, PIXELS = 8, 500, 64


def from_timm(name):
    import timm

    fixed_size = {"img_size": PIXELS} if name.endswith("_224") else {}
    model = timm.create_model(name, num_classes=10, drop_path_rate=0.1, **fixed_size)

    def loss(dtype):
        logits = model(torch.randn(BATCH, 3, PIXELS, PIXELS).to(dtype))
        return torch.nn.functional.cross_entropy(logits.float(), torch.randint(10, [BATCH]))

    return model, loss


def from_transformers(name):
    import transformers as hf

    is_pretrained = name.startswith("hub:")
    config = hf.AutoConfig.from_pretrained(name[4:]) if is_pretrained else hf.AutoConfig.for_model(name)
    kinds = (
        (hf.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING, hf.AutoModelForImageClassification),
        (hf.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING, hf.AutoModelForSeq2SeqLM),
        (hf.MODEL_FOR_MASKED_LM_MAPPING, hf.AutoModelForMaskedLM),
        (hf.MODEL_FOR_CAUSAL_LM_MAPPING, hf.AutoModelForCausalLM),
    )
    kind = next(kind for mapping, kind in kinds if type(config) in mapping)
    if is_pretrained:
        model = kind.from_pretrained(name[4:])
    else:
        sizes = {key: value for key, value in {**SMALL, "vocab_size": WORDS}.items() if hasattr(config, key)}
        model = kind.from_config(hf.AutoConfig.for_model(name, **sizes, decoder_start_token_id=0))

    def loss(dtype):
        if kind is hf.AutoModelForImageClassification:
            return model(torch.randn(BATCH, 3, 32, 32).to(dtype), labels=torch.randint(2, [BATCH])).loss
        words = torch.randint(5, WORDS, [2 if is_pretrained else BATCH, 16])
        is_text = torch.arange(16) < torch.randint(8, 17, [len(words), 1])
        return model(input_ids=words, attention_mask=is_text.long(), labels=words.masked_fill(~is_text, -100)).loss

    return model, loss


def probe(name, half_weights, half, events):
    events.write_text("")
    shadow = TorchProbe()
    torch.manual_seed(0)
    model, loss = from_timm(name[5:]) if name.startswith("timm:") else from_transformers(name)
    dtype = half if half_weights else torch.float32
    optimizer = torch.optim.SGD(model.to(dtype).train().parameters(), 0.0 if half_weights else 1e-3)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024.0, enabled=not half_weights)
    for _ in range(2):
        optimizer.zero_grad()
        with torch.autocast("cpu", half, enabled=not half_weights):
            scaled = scaler.scale(loss(dtype))
        scaled.backward()
        shadow.before_update(optimizer)
        scaler.step(optimizer)
        shadow.after_update(optimizer, scaler.get_scale(), scaler.is_enabled())
        scaler.update()
    shadow.close()
    return [line["probe"] for line in map(json.loads, events.read_text().splitlines()) if "probe" in line][-1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=NAMES.split())
    parser.add_argument("--half-weights", action="store_true", help="in the place of autocast and a GradScaler")
    parser.add_argument("--bf16", action="store_const", const=torch.bfloat16, default=torch.float16, dest="half")
    arguments = parser.parse_args()
    print("| Model | Gradient error | Highest score | Suspects and gaps |\n| --- | --- | --- | --- |")
    with tempfile.NamedTemporaryFile() as file:
        os.environ["AUTOTUNE_EVENTS"] = file.name
        for name in arguments.names:
            result = probe(name, arguments.half_weights, arguments.half, Path(file.name))
            faults = [f"{each['line']}: {each['evidence']}" for each in result["ranking"] if each["score"] >= 1]
            notes = [*faults, *result["unchecked"], result["scale_evidence"], result.get("failure")]
            score = max((each["score"] for each in result["ranking"]), default=0)
            cells = name, f"{result['gradient_error'] or 0:.1%}", f"{score:.1f}", "; ".join(filter(None, notes))
            print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
