"""What all Python tests share: a private home for shardlens, and the suites' markers."""

from pathlib import Path

import pytest

TESTS = Path(__file__).parent
# Folders that need more than `./dev setup` installs. `./dev test FOLDER` runs one.
SUITES = ("editors", "packaging", "gpu")


@pytest.fixture(scope="session", autouse=True)
def private_home(tmp_path_factory):
    """Keeps tests away from the developer's cache and trusted folders, and from a CI job's page."""
    home = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch:
        for kind in ("cache", "config", "data", "state"):
            patch.setenv(f"XDG_{kind.upper()}_HOME", str(home / kind))
        for name in ("GITHUB_STEP_SUMMARY", "GITHUB_WORKSPACE", "NO_COLOR", "FORCE_COLOR"):
            patch.delenv(name, raising=False)
        yield home


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        for suite in SUITES:
            if item.path.is_relative_to(TESTS / suite):
                item.add_marker(suite)
