"""The manual's code runs and prints what it shows, and every public name is documented."""

import doctest
import inspect
import re
import shlex
import tomllib
from pathlib import Path

import pandas as pd
import pytest
from flax import nnx

import whiteout_jax as wj
from whiteout_jax import cli, estimators
from whiteout_jax.study.experiment.config import load_config

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
NUMBER = r"-?\d+\.?\d*(?:e[-+]?\d+)?"
# A block of Python, and the block of text that directly follows it, if one does.
EXAMPLE = re.compile(r"```python\n(.*?)```(?:\n\n```text\n(.*?)```)?", re.DOTALL)


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def commands(page):
    """The arguments of each `whiteout` command on a page, up to any redirection."""
    lines = "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines()
    own = [line.split(" > ")[0] for line in lines if line.startswith("whiteout ")]
    return [shlex.split(line, comments=True)[1:] for line in own]


def words(output):
    """Sorted, since rows that are ranked by a score may change places between machines."""
    return sorted(re.findall(r"[A-Za-z_]+", re.sub(NUMBER, " ", output)))


def numbers(output):
    return sorted(float(number) for number in re.findall(NUMBER, output))


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_a_pages_examples_print_what_it_shows(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for code, shown in EXAMPLE.findall(page.read_text()):
        exec(compile(code, page.name, "exec"), namespace)
        printed = capsys.readouterr().out
        if not shown:
            assert "nan" not in words(printed.lower())
            continue
        assert words(printed) == words(shown), printed
        if page.name.startswith("tutorial"):  # Their text draws conclusions from the figures.
            assert numbers(printed) == pytest.approx(numbers(shown), rel=0.05, abs=0.04), printed


def test_the_table_tutorials_commands_diagnose_the_new_rows(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    page, namespace = ROOT / "docs/tutorial-table.md", {}
    exec(blocks(page, "python")[0], namespace)
    small = ["--hidden=8", "--epochs=20", "--folds=2", "--variants=1", "--rounds=1", "--quiet"]
    tune, _compare, predict = commands(page)  # `compare` compiles for half a minute.
    assert cli.main([*tune, *small]) == 0
    capsys.readouterr()
    assert cli.main(predict) == 0
    Path("predicted.csv").write_text(capsys.readouterr().out)
    predicted = pd.read_csv("predicted.csv").set_index("id").prediction
    truth = namespace["table"].set_index("id").diagnosis[predicted.index]
    assert len(predicted) == 5 and (predicted == truth).sum() >= 4


def test_every_command_and_config_in_the_manual_is_valid():
    parser, checked = cli._parser(), 0
    for page in PAGES:
        for arguments in commands(page):
            args = parser.parse_args(arguments)
            if args.command == "run" and args.config.parent.name == "configs":
                load_config(ROOT / args.config, args.scale, tomllib.loads("\n".join(args.set)))
                checked += 1
        for config in blocks(page, "toml"):
            load_config(tomllib.loads(config), "standard", {})
    assert checked


def public_names():
    names = {name: getattr(wj, name) for name in wj.__all__ if name != "theory"}
    names |= {name: getattr(wj.theory, name) for name in wj.theory.__all__}
    names |= {name: value for name, value in vars(estimators).items() if name[:8] == "Whiteout"}
    return names


def test_the_reference_lists_every_public_name():
    listed = re.findall(r"^::: .*\.(\w+)$", (ROOT / "docs/api.md").read_text(), re.MULTILINE)
    assert set(public_names()) - set(listed) == set()


def test_every_public_name_documents_its_arguments_and_has_an_example():
    """pytest runs the examples themselves as doctests."""
    faults = []
    for name, value in public_names().items():
        # A class inherits the descriptions of the arguments that it inherits.
        owners = value.__mro__ if inspect.isclass(value) else [value]
        text = "\n".join(inspect.getdoc(owner) or "" for owner in owners)
        described = re.findall(r"^ +\*{0,2}(\w+):", text, re.MULTILINE)
        # The signature of an NNX class is that of its metaclass.
        is_module = inspect.isclass(value) and issubclass(value, nnx.Module)
        for argument in inspect.signature(value.__init__ if is_module else value).parameters:
            if argument not in [*described, "self"]:
                faults.append(f"{name} does not describe {argument}")
        if not doctest.DocTestParser().get_examples(value.__doc__ or ""):
            faults.append(f"{name} has no example")
    assert not faults, "\n".join(faults)
