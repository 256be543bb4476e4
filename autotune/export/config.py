"""The user's config with the recipe in it. An export holds a patch and a digest, and the rest is read from disk."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterator
from pathlib import Path

from autotune import configs
from autotune.configs.splice import flow_text, line_end
from autotune.configs.tree import BOM, read_text
from autotune.core.errors import BadInputError
from autotune.core.layout import RunFolder
from autotune.core.secrets import secrets_in_text
from autotune.core.snapshot import Export
from autotune.export.patch import masked, match_masked, patch_of, patched

_LEAD = re.compile(rf"{BOM}?(?:#!.*\n)?")  # These must stay above the header.


def config_digest(text: str) -> str:
    """Secrets do not count, so one may be renewed after the study, and none can be guessed from the digest."""
    return hashlib.sha256(masked(text, secrets_in_text(text)).encode(errors="surrogateescape")).hexdigest()


def config_texts(export: Export, text: str | None = None) -> tuple[str, str]:
    """Returns the config that the study ran, and the same with the recipe in it. `text` may be either of them."""
    for known in _known_texts(export) if text is None else [text]:
        for before in (known, patched(known, export.patch, reverse=True)):
            if before is not None and _is_original(export, before):
                after = patched(before, export.patch)
                if after is not None:
                    return before, after
    raise BadInputError(
        f"{export.config_path} has changed since the study, and so has the run folder's best.yaml. "
        f"Restore either, or make these edits by hand:\n{export.patch}"
    )


def _known_texts(export: Export) -> Iterator[str]:
    config, best = Path(str(export.config_path)), RunFolder(Path(export.folder or "")).best
    if config.is_file():
        yield read_text(config)
    if best.is_file():
        yield re.sub(rf"\A({_LEAD.pattern})(?:#.*\n){{{len(_header(export))}}}", r"\1", read_text(best))
    yield export.config_before


def _is_original(export: Export, text: str) -> bool:
    if export.config_digest is None:  # Format 1 stored the whole text, without its secrets.
        return bool(match_masked(export.config_before, text))
    return config_digest(text) == export.config_digest


def is_applied(export: Export) -> bool:
    """Whether the user's config holds the recipe now."""
    path = Path(str(export.config_path))
    return not export.patch or (path.is_file() and read_text(path) == config_texts(export)[1])


def config_patch(export: Export) -> str:
    """Returns the patch with the config's own secrets in it, so that `git apply` takes it."""
    if not export.patch:
        return ""
    return patch_of(*config_texts(export), Path(str(export.config_path)), Path(export.workdir))


def best_text(export: Export, config: str | None = None, *, relocated: bool = False) -> str:
    """Returns best.yaml, from this text of the config or from disk. A `relocated` one names its bases in full."""
    if export.config_path is None:
        changes = export.recipe if export.changes is None else export.changes
        text = "".join(f"{flow_text(k)}: {flow_text(v)}\n" for k, v in changes.items() if v is not None) or "{}\n"
    else:
        text = config_texts(export, config)[1]
        if relocated:
            text = configs.parse(text, Path(export.config_path)).rewrite({}, relocated=True)
    header = "".join(f"# {line}{line_end(text)}" for line in _header(export))
    return _LEAD.sub(lambda lead: lead[0] + header, text, count=1)


def is_json(export: Export) -> bool:
    return Path(export.config_path or "").suffix.lower() == ".json"


def _header(export: Export) -> list[str]:
    lines = [export.coverage] if export.coverage else []
    if export.elsewhere:
        lines += ["This recipe also changes how training is started:", *(f"  {line}" for line in export.elsewhere)]
    return [] if is_json(export) else lines  # JSON has no comments.
