#!/usr/bin/env python3
"""Holds the field and variant names in the take-over snapshot to those in snapshot.lock.

A newer daemon must read what an older one wrote. So no name may go unless an alias keeps it, and a
new field of an old struct needs a default. `--update` records changes that keep to that.
"""

import re
import sys
from pathlib import Path
from typing import Iterator, NamedTuple

ROOT = Path(__file__).resolve().parent.parent
LOCK = ROOT / "scripts/snapshot.lock"
START = re.compile(
    r"#\[derive\([^)]*\bDeserialize\b[^)]*\)\](?P<attributes>(?:\s*#\[.*\])*)\s*"
    r"(?:pub(?:\([^)]*\))? )?(?P<kind>struct|enum) (?P<name>\w+)[^{;(]*\{"
    r"|snapshot_format!\((?:pub(?:\([^)]*\))? )?\w+, (?P<owned>\w+) \{"
)
MEMBER = re.compile(r"^(?:#\[\])*(?:pub(?:\(\))? )?(\w+)")
# Read from TOML, and never written.
CONFIGURATION = "userspace/daemon/src/config/file.rs"


class Member(NamedTuple):
    name: str
    aliases: list[str]
    may_be_missing: bool


def split_members(text: str) -> Iterator[tuple[str, str]]:
    """Each member up to the closing brace: whole, and without what its brackets hold."""
    depth, whole, outline = 0, "", ""
    for character in text.replace("->", ""):
        depth -= character in ")]}>"
        if depth < 0 or (depth == 0 and character == ","):
            if outline.strip():
                yield whole, re.sub(r"\]\s+", "]", outline.strip())
            if depth < 0:
                return
            whole, outline = "", ""
            continue
        whole += character
        outline += character if depth == 0 else ""
        depth += character in "([{<"


def members(body: str, all_optional: bool) -> Iterator[Member]:
    for whole, outline in split_members(body):
        found = MEMBER.match(outline)
        if found and not re.search(r"serde\(skip\b", whole):
            has_default = bool(re.search(r"serde\([^)]*\bdefault\b", whole))
            aliases = re.findall(r'alias = "(\w+)"', whole)
            yield Member(found[1], aliases, all_optional or has_default)


def types() -> dict[str, list[Member]]:
    """By crate and name, so that a type may move between files."""
    found: dict[str, list[Member]] = {}
    for path in sorted(ROOT.glob("userspace/*/src/**/*.rs")):
        if path == ROOT / CONFIGURATION:
            continue
        text = re.sub(r"//.*", "", path.read_text().split("#[cfg(test)]\nmod tests")[0])
        for start in START.finditer(text):
            optional = start["kind"] == "enum" or "default" in (start["attributes"] or "")
            name = f"{path.relative_to(ROOT).parts[1]}::{start['name'] or start['owned']}"
            found.setdefault(name, []).extend(members(text[start.end():], optional))
    return found


def breaks(locked: dict[str, list[str]], current: dict[str, list[Member]]) -> Iterator[str]:
    for name, old in locked.items():
        if name not in current:
            yield f"{name} has gone; if it was only renamed, rename it in {LOCK.name} too"
            continue
        readable = {known for one in current[name] for known in [one.name, *one.aliases]}
        for gone in sorted(set(old) - readable):
            yield f"{name} no longer reads `{gone}`; keep it, or give its successor an alias"
        for one in current[name]:
            if not one.may_be_missing and not {one.name, *one.aliases} & set(old):
                yield f"{name} has the new field `{one.name}`; give it #[serde(default)]"


def main() -> int:
    lines = (line.split() for line in LOCK.read_text().splitlines())
    locked, current = {name: rest for name, *rest in lines}, types()
    problems = list(breaks(locked, current))
    text = "".join(
        " ".join([name, *sorted({*locked.get(name, []), *(one.name for one in found)})]) + "\n"
        for name, found in sorted(current.items())
    )
    if not problems and sys.argv[1:] == ["--update"]:
        LOCK.write_text(text)
    elif not problems and text != LOCK.read_text():
        problems = [f"{LOCK.name} is out of date; run {Path(__file__).name} --update"]
    for problem in problems:
        print(f"error: {problem}", file=sys.stderr)
    return int(bool(problems))


if __name__ == "__main__":
    sys.exit(main())
