"""The rules that keep the source in layers, read off its import statements."""

import ast
import re
from collections import Counter
from graphlib import TopologicalSorter
from importlib import import_module
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
FOLDERS = ("language", "compiler", "backends", "runtime")
# Lowest first. A module may import from its own layer and from those below.
LAYERS = ("compiler.ir", "language", "compiler", "backends", "runtime", "")
VENDOR_WORDS = re.compile(
    r"nvidia|cuda|nvvm|nvptx|hopper|ampere|blackwell|rocm|amdgcn|amdgpu|[cr]dna|wgmma|mfma|wmma|dpas|spir-?v"
    r"|(?<![a-z])(amd|intel|hip|xpu|ptx|bmg|pvc|sm_\d+|gfx\d+)(?![a-z])"
)


def module_name(path):
    """Without the leading `tilewright`, and with a package's `__init__`."""
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removeprefix("tilewright.")


FILES = sorted({path.resolve() for folder in (*FOLDERS, "tilewright") for path in (ROOT / folder).rglob("*.py")})
SOURCES = {module_name(path): path.read_text() for path in FILES}


def imports(module):
    """Each name that the module imports, in full, and whether the import was written as a relative one."""
    package = f"tilewright.{module}".rpartition(".")[0]
    for node in ast.walk(ast.parse(SOURCES[module])):
        if isinstance(node, ast.Import):
            yield from ((alias.name, False) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            source = resolve_name("." * node.level + (node.module or ""), package)
            yield from ((f"{source}.{alias.name}", node.level > 0) for alias in node.names)


@pytest.fixture(scope="module")
def edges():
    return [(module, *imported) for module in SOURCES for imported in imports(module)]


@pytest.fixture(scope="module")
def inner_edges(edges):
    inner = [(module, name.removeprefix("tilewright.")) for module, name, relative in edges if relative]
    assert ("backends.registry", "backends.interface.Backend") in inner
    return inner


def layer(name):
    return next(i for i, prefix in enumerate(LAYERS) if not prefix or f"{name}.".startswith(f"{prefix}."))


def back_end(name):
    first, second, *_ = *name.split("."), ""
    return second if first == "backends" and f"backends.{second}.__init__" in SOURCES else None


def test_imports_point_one_way(inner_edges):
    assert [(module, name) for module, name in inner_edges if layer(name) > layer(module)] == []


def test_a_back_end_is_imported_only_by_itself(inner_edges):
    """Not by another back end, nor by the runtime or the front door, which reach it through the registry."""
    assert [(module, name) for module, name in inner_edges if back_end(name) not in (None, back_end(module))] == []


def test_the_package_imports_itself_by_relative_names(edges):
    own = ("tilewright", *FOLDERS)
    assert [(module, name) for module, name, relative in edges if not relative and name.split(".")[0] in own] == []


def test_the_compiler_names_no_vendor():
    found = [
        (module, number, match[0])
        for module, source in SOURCES.items()
        if module.startswith("compiler.")
        for number, line in enumerate(source.lower().splitlines(), 1)
        if (match := VENDOR_WORDS.search(line))
    ]
    assert found == []


def test_every_module_says_its_job():
    assert [module for module, source in SOURCES.items() if not ast.get_docstring(ast.parse(source))] == []


def test_the_top_folders_are_the_packages_own():
    assert [(ROOT / "tilewright" / name).resolve() for name in FOLDERS] == [ROOT / name for name in FOLDERS]


def test_no_folder_has_over_twenty_files():
    sizes = Counter(str(path.parent.relative_to(ROOT)) for path in FILES)
    assert {folder: size for folder, size in sizes.items() if size > 20} == {}


def nodes_that_run(node):
    yield node
    if not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            if not isinstance(child, ast.expr):
                yield from nodes_that_run(child)


def imported_modules(module):
    """The modules of ours that it imports, at its top or inside a function, but not for type checkers alone.
    The language's operators and its maths library are written in each other, so there only the top counts."""
    package = f"tilewright.{module}".rpartition(".")[0]
    tree = ast.parse(SOURCES[module])
    for node in tree.body if module.startswith("language.") else nodes_that_run(tree):
        if isinstance(node, ast.ImportFrom) and node.level:
            source = resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names:
                homes = f"{source}.{alias.name}", f"{source}.{alias.name}.__init__", source, f"{source}.__init__"
                yield next(home for path in homes if (home := path.removeprefix("tilewright.")) in SOURCES)


def test_there_is_no_import_cycle_even_through_an_import_inside_a_function():
    graph = {module: set(imported_modules(module)) for module in SOURCES}
    assert "runtime.pytorch.graph_tracing" in graph["runtime.launch.launchable"]
    assert "backends.interface" in graph["backends.registry"]
    TopologicalSorter(graph).prepare()  # raises CycleError, which names the modules


def class_chains():
    """Each class of ours with all of ours that it inherits from, mixins included."""
    for name in SOURCES:
        if not name.endswith("__main__"):
            module = import_module(f"tilewright.{name}".removesuffix(".__init__"))
            for found in vars(module).values():
                if isinstance(found, type) and found.__module__ == module.__name__:
                    yield [base.__name__ for base in found.__mro__ if base.__module__.startswith("tilewright")]


def test_no_class_chain_is_deeper_than_five():
    chains = list(class_chains())
    assert ["Rewriter", "Builder"] in chains
    assert [chain for chain in chains if len(chain) > 5] == []
