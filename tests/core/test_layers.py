"""Imports point only down the list in src/lib.rs."""

import re

from harness import ROOT

SOURCE = ROOT / "src"


def levels():
    """Each module's level, from the top. Modules with no blank line between them share one."""
    blocks = (SOURCE / "lib.rs").read_text().split("\n\n")
    return {
        name: level for level, block in enumerate(blocks) for name in re.findall(r"^(?:pub )?mod (\w+);", block, re.M)
    }


def imports(code, depth):
    """The top modules that `code` names, in a file `depth` modules below the crate's root."""
    code = re.sub(r"//.*", "", code)
    # In a module of tests, one more `super` leads to the root.
    for part, supers in zip(code.split("\nmod tests {", 1), [depth, depth + 1], strict=False):
        for path in re.findall(rf"(?<![\w:])(?:crate::|(?:super::){{{supers}}})(\w+|\{{[^;]*)", part):
            group = path[1:]
            while (flat := re.sub(r"\{[^{}]*\}", "", group)) != group:
                group = flat
            yield from re.findall(r"(?:^|,)\s*(\w+)", group) if path.startswith("{") else [path]


def test_every_way_to_import_is_seen():
    code = "use crate::{a::{x, y}, b};\nuse super::super::c::Z;\nuse super::own;\nfn f() { crate::d::g() } // crate::e"
    assert list(imports(code, 2)) == ["a", "b", "c", "d"]


def test_imports_point_only_down():
    level, upward = levels(), []
    for file in sorted(set(SOURCE.rglob("*.rs")) - {SOURCE / "main.rs", SOURCE / "lib.rs"}):
        path = [part for part in file.relative_to(SOURCE).with_suffix("").parts if part != "mod"]
        above = {name for name in imports(file.read_text(), len(path)) if level.get(name, 1000) < level[path[0]]}
        upward += [f"{file.relative_to(ROOT)} imports {name}" for name in sorted(above)]
    assert upward == []
