#!/usr/bin/env python3
"""Checks that crates depend on each other only as docs/architecture.md draws them, and that no
modules import each other in a circle."""

import graphlib
import re
import sys
from collections.abc import Iterator
from pathlib import Path

Module = tuple[str, ...]

# Each crate may also use whatever these use.
LAYERS: dict[str, list[str]] = {
    "sodium": [],
    "proto": ["sodium"],
    "io": ["proto"],
    "xdp": ["io"],
    "flood": ["proto"],
    "rpc": [],
    "api": ["rpc"],
    "client": ["api"],
    "directory": ["proto", "rpc"],
    "runtime": ["io", "directory"],
    "daemon": ["api", "runtime", "xdp"],
    "cli": ["daemon", "client", "flood"],
}


def below(crate: str) -> set[str]:
    return {lower for direct in LAYERS[crate] for lower in {direct} | below(direct)}


def wrong_dependencies(folder: Path) -> Iterator[str]:
    table = (folder / "Cargo.toml").read_text().partition("[dependencies]")[2].split("\n[")[0]
    for name in re.findall(r"^minimalt[\w-]*", table, re.MULTILINE):
        if name.removeprefix("minimalt-") not in below(folder.name):
            yield f"{folder.name} depends on {name}"


def expand(tree: str) -> Iterator[Module]:
    """The paths of a `use` tree with no spaces, such as a::{b,c::{d,e}}."""
    inner = re.search(r"([\w:]*)\{([^{}]*)\}", tree)
    if inner is None:
        yield from (tuple(path.split("::")) for path in tree.split(",") if path)
    else:
        flat = ",".join(inner[1] + item for item in inner[2].split(",") if item)
        yield from expand(tree[: inner.start()] + flat + tree[inner.end():])


def paths(source: str) -> list[Module]:
    """What a file imports or names by a path, outside its comments and tests."""
    source = re.sub(r"//.*", "", re.split(r"#\[cfg\(test\)\]\s*[\w() ]*mod \w+ \{", source)[0])
    trees = re.findall(r"\buse ([^;]+);", source)
    trees += re.findall(r"\b(?:crate|super)(?:::\w+)+", source)
    return [path for tree in trees for path in expand(re.sub(r" as \w+|\s", "", tree))]


def owner(imports: dict[Module, list[Module]], at: Module, path: Module) -> Module | None:
    """The module that defines what `path` names in module `at`. None if it is another crate's."""
    if path[0] not in ("crate", "super", "self") and at + path[:1] not in imports:
        return None
    for name in path:
        if name in ("crate", "super", "self"):
            at = {"crate": (), "super": at[:-1], "self": at}[name]
        elif at + (name,) in imports:
            at += (name,)
        else:
            origins = (origin for origin in imports[at] if origin[-1] == name and origin != path)
            origin = next(origins, None)
            return at if origin is None else owner(imports, at, origin)
    return at


def circles(folder: Path) -> Iterator[str]:
    """A module may use its own ancestors and descendants. Anything else ties two siblings."""
    imports = {}
    for file in (folder / "src").rglob("*.rs"):
        parts = file.relative_to(folder / "src").with_suffix("").parts
        if parts[-1] not in ("main", "tests"):
            imports[parts[:-1] if parts[-1] in ("mod", "lib") else parts] = paths(file.read_text())
    graph: graphlib.TopologicalSorter[Module] = graphlib.TopologicalSorter()
    for user, used in imports.items():
        for target in (owner(imports, user, path) or () for path in used):
            depth = next((n + 1 for n, (a, b) in enumerate(zip(user, target)) if a != b), None)
            if depth is not None:
                graph.add(user[:depth], target[:depth])
    try:
        graph.prepare()
    except graphlib.CycleError as error:
        names = ("::".join(module) for module in reversed(error.args[1]))
        yield f"{folder.name} has a circle: {' uses '.join(names)}"


def main() -> int:
    crates = sorted((Path(__file__).parent.parent / "userspace").iterdir())
    problems = [text for crate in crates for text in (*wrong_dependencies(crate), *circles(crate))]
    for problem in problems:
        print(f"error: {problem}", file=sys.stderr)
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
