import re
from pathlib import Path

import whiteout_jax

ORDER = ["noise", "data", "nn", "theory", "train", "tuning", "study", "report", "estimators", "cli"]


def test_imports_run_one_way():
    package = Path(whiteout_jax.__file__).parent
    for path in set(package.rglob("*.py")) - {package / "__init__.py"}:
        own = ORDER.index(path.relative_to(package).parts[0].removesuffix(".py"))
        imported = re.findall(r"^ *from whiteout_jax\.(\w+)", path.read_text(), re.MULTILINE)
        assert all(ORDER.index(name) <= own for name in imported), path
