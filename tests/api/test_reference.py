"""The exports of `mmtlab` agree with their reference page, their type stub and their docstrings."""

import ast
import inspect
import re
import subprocess
import sys
from annotationlib import Format
from pathlib import Path

import pytest

import mmtlab

REFERENCE = (Path(__file__).parents[2] / "docs/api.md").read_text()
FUNCTIONS = [name for name in mmtlab.__all__ if name.islower()]


def test_the_reference_has_a_row_for_each_export():
    assert sorted(re.findall(r"^\| `(\w+)", REFERENCE, re.MULTILINE)) == mmtlab.__all__


def test_the_type_stub_imports_each_export_from_its_module():
    stub = ast.parse(Path(mmtlab.__file__).with_suffix(".pyi").read_text())
    imports = [node for node in stub.body if isinstance(node, ast.ImportFrom)]
    modules = {alias.asname: node.module for node in imports for alias in node.names}
    assert modules == {name: getattr(mmtlab, name).__module__ for name in mmtlab.__all__}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_reference_and_the_docstring_list_each_parameter(name):
    function = getattr(mmtlab, name)
    signature = inspect.signature(function, annotation_format=Format.STRING)
    parameters = [
        parameter.replace(annotation=parameter.empty, default=parameter.empty)
        for parameter in signature.parameters.values()
    ]
    assert f"| `{name}{inspect.Signature(parameters)}` |" in REFERENCE
    docstring = inspect.getdoc(function)
    arguments_section = docstring.partition("Args:\n")[2].partition("\n\n")[0]
    assert re.findall(r"^    (\w+): ", arguments_section, re.MULTILINE) == list(
        signature.parameters
    )
    assert ("Returns:" in docstring) == (signature.return_annotation != "None")


def test_exports_are_imported_lazily():
    program = (
        "import sys, mmtlab; mmtlab.load_results, mmtlab.score_translations, mmtlab.run_script\n"
        "print([name for name in ('torch', 'ray', 'mlflow') if name in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"
    assert set(mmtlab.__all__) <= set(dir(mmtlab))
    assert not hasattr(mmtlab, "run_studies")
