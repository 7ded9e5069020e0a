"""All tests. development.md in docs/ says which `make` target runs which."""

import pytest

pytest.register_assert_rewrite("tests.harness")
