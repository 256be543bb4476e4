import sys

import pytest
from hypothesis import HealthCheck, settings

from tests.support.project import Project

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=50, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _own_import_path(monkeypatch):
    """MindSpore adds to it, and later tests would depend on their order."""
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path / "my repo 仓库")
