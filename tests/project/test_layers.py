"""The shape of the source: who may import whom, and where torch's private API may appear."""

import ast
import functools
import re
import sys
import tomllib
from collections import defaultdict
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).resolve().parents[2]
PACKAGE = ROOT / "python/torchlens_nb"
LAYERS = [
    *("errors", "internals", "records", "options", "tensors", "ops", "observe", "rerun", "arrays"),
    *("capture", "analysis", "rules", "graph", "cards", "explorer", "export", "results"),
    *("questions", "bridge", "api", "testing", "extension", "cli", "__init__", "__main__"),
]
# `tl.options` and `tl.export` only gather public names from the layers that define them.
NAMESPACES = (PACKAGE / "options.py", PACKAGE / "export/__init__.py")
PRIVATE_HOME = PACKAGE / "internals"
TORCH_OBJECTS = (torch.Tensor, torch.UntypedStorage, torch.nn.Module(), torch.Generator)
PRIVATE_ATTRIBUTES = {
    name for owner in TORCH_OBJECTS for name in dir(owner) if re.fullmatch(r"_[^_].*", name)
}
INTERPRETER_NAMES = "|".join(
    (
        # Frames: their variables, a fixed depth, and the names of their functions.
        r".*\.(f_locals|f_back\.f_back|co_(qual)?name\.\w+)",
        r"inspect\.(stack|getargvalues|getouterframes)",
        r"gc\.get_(objects|referrers|referents)",
        r"(dis|opcode)(\.\w+)?|.*\.(co_code|co_positions)",
    )
)


@functools.cache
def sources():
    return {path: ast.parse(path.read_text(encoding="utf-8")) for path in PACKAGE.rglob("*.py")}


@functools.cache
def nodes(tree):
    wanted = ast.Import | ast.ImportFrom | ast.Attribute | ast.Call | ast.Compare
    return [node for node in ast.walk(tree) if isinstance(node, wanted)]


def dotted(node):
    """As `ast.unparse`, which is slow, with `?` for whatever is not a name or a constant."""
    if isinstance(node, ast.Attribute):
        return f"{dotted(node.value)}.{node.attr}"
    return repr(node.value) if isinstance(node, ast.Constant) else getattr(node, "id", "?")


def imports(tree):
    """Every dotted name that is imported anywhere in the tree, inside functions too."""
    for node in nodes(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def downward_imports(layer, tree):
    allowed = LAYERS[: LAYERS.index(layer) + 1]
    if layer in ("cli", "__init__", "__main__"):
        allowed = LAYERS
    ours = [name for name in imports(tree) if name.split(".")[0] == "torchlens_nb"]
    return [name for name in ours if [*name.split("."), "__init__"][1] not in allowed]


def private_torch_uses(tree):
    read = [dotted(node) for node in nodes(tree) if isinstance(node, ast.Attribute)]
    names = [name for name in (*imports(tree), *read) if re.match(r"torch(\.\w+)*\._[^_]", name)]
    on_objects = [name for name in read if name.rpartition(".")[2] in PRIVATE_ATTRIBUTES]
    return names + [name for name in on_objects if not re.fullmatch(r"self\.\w+", name)]


def uses_of_the_interpreter(tree):
    """Ways to depend on how a library is written inside, with no private name in sight."""
    read = [dotted(node) for node in nodes(tree) if isinstance(node, ast.Attribute)]
    found = [name for name in (*imports(tree), *read) if re.fullmatch(INTERPRETER_NAMES, name)]
    for node in nodes(tree):
        is_deep = isinstance(node, ast.Call) and dotted(node.func) == "sys._getframe"
        is_deep = is_deep and any(dotted(depth) not in ("0", "1") for depth in node.args)
        if is_deep or (isinstance(node, ast.Compare) and matches_by_name(node)):
            found.append(ast.unparse(node))
    return found


def matches_by_name(comparison):
    """The names that Python itself gives, as `__exit__` and `<module>`, are no library's."""
    sides = [dotted(side) for side in (comparison.left, *comparison.comparators)]
    is_pythons = any(re.fullmatch(r"'(__\w+__|<\w+>)'", side) for side in sides)
    return not is_pythons and any(side.endswith((".co_name", ".co_qualname")) for side in sides)


def test_a_layer_imports_only_from_those_above_it():
    found = {
        str(path): downward_imports(path.relative_to(PACKAGE).with_suffix("").parts[0], tree)
        for path, tree in sources().items()
        if path not in NAMESPACES
    }
    assert {path: names for path, names in found.items() if names} == {}


def test_private_torch_api_stays_in_one_folder():
    found = {path: private_torch_uses(tree) for path, tree in sources().items()}
    inside = [found.pop(path) for path in PRIVATE_HOME.glob("*.py")]
    assert any(inside)
    assert [f"{path.relative_to(PACKAGE)}: {names}" for path, names in found.items() if names] == []


def test_frames_the_collector_and_bytecode_stay_in_that_folder():
    found = {path: uses_of_the_interpreter(tree) for path, tree in sources().items()}
    inside = [found.pop(path) for path in PRIVATE_HOME.glob("*.py")]
    assert any(inside)
    assert [f"{path.relative_to(PACKAGE)}: {names}" for path, names in found.items() if names] == []


def test_every_imported_package_is_a_declared_dependency():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    declared = {re.match(r"\w+", requirement)[0] for requirement in project["dependencies"]}
    used = {name.split(".")[0].lower() for tree in sources().values() for name in imports(tree)}
    # Jinja2 documents markupsafe as the way to mark text safe.
    # Only `to_pandas()` imports pandas, and it says so when pandas is missing.
    assert used - sys.stdlib_module_names - {"torchlens_nb", "markupsafe", "pandas"} <= declared


@pytest.mark.parametrize(
    "line",
    [
        "from torchlens_nb.results.op import Op",
        "from torchlens_nb import explorer",
        "def late(): import torchlens_nb",
    ],
)
def test_a_downward_import_is_noticed(line):
    assert downward_imports("cards", ast.parse(line))


@pytest.mark.parametrize(
    "line",
    ["torch._C.x()", "from torch.utils import _pytree", "x[0]._version", "self.model._modules"],
)
def test_private_torch_api_is_noticed(line):
    assert private_torch_uses(ast.parse(line))


@pytest.mark.parametrize(
    ("line", "is_noticed"),
    [
        ("frame.f_code.co_name == 'zero_grad'", True),
        ("code.co_name in NAMES", True),
        ("code.co_qualname.endswith('scale')", True),
        ("outer.f_locals['cls']", True),
        ("sys._getframe(3)", True),
        ("sys._getframe(depth)", True),
        ("frame.f_back.f_back", True),
        ("gc.get_objects()", True),
        ("from gc import get_referrers", True),
        ("import dis", True),
        ("code.co_positions()", True),
        ("sys._getframe(1).f_code.co_name == '__exit__'", False),
        ("Source(code.co_filename, frame.f_lineno, code.co_name)", False),
        ("gc.collect()", False),
    ],
)
def test_uses_of_the_interpreter_are_noticed(line, is_noticed):
    assert bool(uses_of_the_interpreter(ast.parse(line))) == is_noticed


def test_no_class_name_means_two_things():
    places = defaultdict(list)
    for path, tree in sources().items():
        for node in tree.body:
            if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
                places[node.name].append(path)
    assert {name: paths for name, paths in places.items() if len(paths) > 1} == {}
