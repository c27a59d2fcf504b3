"""The two distributions both ship the `draftwire` package, so their metadata must agree."""

import tomllib

from tests.support.programs import ROOT

PRODUCT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
CLIENT = tomllib.loads((ROOT / "common/pyproject.toml").read_text())["project"]


def test_the_client_has_the_products_version_and_a_subset_of_its_dependencies():
    assert CLIENT["version"] == PRODUCT["version"]
    assert CLIENT["requires-python"] == PRODUCT["requires-python"]
    assert set(CLIENT["dependencies"]) < set(PRODUCT["dependencies"])


def test_the_product_depends_on_no_unpublished_package():
    assert [name for name in PRODUCT["dependencies"] if name.startswith("draftwire")] == []
