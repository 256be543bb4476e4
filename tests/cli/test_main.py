import os

from tests.support.project import autotune
from tests.support.toy import Toy


def test_a_name_that_the_locale_cannot_hold_gets_a_fix_that_works(tmp_path):
    Toy(tmp_path).edit({"name": "模型"})
    locale = os.environ | {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0"}
    refused, mended = (
        autotune("run", "target.yaml", "--dry-run", cwd=tmp_path, env=locale | {"PYTHONUTF8": flag}) for flag in "01"
    )
    assert (refused.returncode, mended.returncode) == (2, 0)
    assert "PYTHONUTF8=1" in refused.stderr
