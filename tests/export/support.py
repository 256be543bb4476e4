from autotune.export import build_export


def export(target, changes=None):
    return build_export(target, target.start | (changes or {}), target.path.parent / "run")
