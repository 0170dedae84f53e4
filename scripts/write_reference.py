"""Writes the generated parts of the pages in docs/reference from the code.

Run it after changing a setting, a flag, a route or a public docstring: `.venv/bin/python scripts/write_reference.py`.
A test fails until you do. A page asks for a part with `<!-- generated: CALL -->`, which calls a function of this file,
and ends the part with `<!-- end -->`. The rest of the page is written by hand.
"""

import argparse
import ast
import inspect
import json
import pkgutil
import re
import textwrap
from pathlib import Path
from types import SimpleNamespace
from typing import Literal, get_args, get_origin

from pydantic import BaseModel

from rlserve import cli, errors
from rlserve.config import ServeConfig
from rlserve.diffusion.models import inspect_model
from rlserve.protocol.messages import ModelInfo
from rlserve.serving.admission import Admission
from rlserve.serving.http import guard
from rlserve.serving.http.routes import build_routes

ROOT = Path(__file__).parents[1]
FOLDER = ROOT / "docs/reference"
PART = re.compile(r"^(<!-- generated: ([^\n]+) -->\n).*?^(<!-- end -->)$", re.DOTALL | re.MULTILINE)


def prose(text):
    """Plain text as Markdown. Names with an underscore, flags and variables become code."""
    parts = re.split(r"(`[^`]*`)", text)
    name = r"(?<![\w/\"'.-])(\$[A-Z_]+|--[a-z][\w-]*|(?:[a-z]+\.)*[a-z][a-z0-9]*(?:_[a-z0-9]+)+)(?![\w/=-])"
    parts[::2] = [re.sub(name, r"`\1`", re.sub(r"([*<])", r"\\\1", part)) for part in parts[::2]]
    return "".join(parts)


def sentence(text, of):
    assert text, f"{of} needs a description"
    text = " ".join(text.split())
    plain_word = re.match(r"(?!fp32|uint8|rlserve|vLLM|[a-z]+[_:.(])[a-z]", text)
    return prose((text[0].upper() + text[1:] if plain_word else text).rstrip(".") + ".")


def table(heads, rows):
    lines = [heads, ["---"] * len(heads), *([cell.replace("|", r"\|") for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines) if len(lines) > 2 else ""


def joined(*parts):
    return "\n\n".join(filter(None, parts))


def codes(values):
    return ", ".join(f"`{each}`" for each in values)


def choices(kind):
    """The values of each Literal in a type."""
    return (
        list(get_args(kind)) if get_origin(kind) is Literal else [x for part in get_args(kind) for x in choices(part)]
    )


def default_of(name, field):
    if field.is_required():
        return "required"
    value = field.get_default(call_default_factory=True)
    if name.endswith("_bytes"):
        return f"{value >> 30} GiB" if value >> 30 else f"{value >> 20} MiB"
    if value is None or isinstance(value, BaseModel) or value in ({}, ()):
        return ""
    return "`" + json.dumps(value).replace('"', "").replace("e-0", "e-") + "`"


def settings(path, start=None, stop=None, without=()):
    """A table of a pydantic model's fields, from `start` up to the one before `stop`."""
    fields = pkgutil.resolve_name(f"rlserve.{path}").model_fields
    names = list(fields)
    rows = []
    for name in names[names.index(start) if start else 0 : names.index(stop) if stop else None]:
        if name not in without:
            meaning = prose(fields[name].description or sentence("", f"{path}.{name}"))
            label = "It may list" if "tuple[" in str(fields[name].annotation) else "Values:"
            values = f" {label} {codes(found)}." if len(found := choices(fields[name].annotation)) > 1 else ""
            most = [f" At most {each.le}." for each in fields[name].metadata if getattr(each, "le", 1e3) < 1e3]
            rows.append([f"`{name}`", default_of(name, fields[name]), meaning + values + "".join(most)])
    return table(["Setting", "Default", "Meaning"], rows)


def commands():
    [group] = [each for each in cli._parser()._actions if isinstance(each, argparse._SubParsersAction)]
    parts = []
    for name, parser in group.choices.items():
        formatter = argparse.HelpFormatter(name)
        places = [each for each in parser._actions if not each.option_strings]
        usage = " ".join(formatter._format_args(each, each.dest.upper()) for each in places)
        parts += [f"## rlserve {name}", f"```text\nrlserve {name} {usage} [FLAGS]\n```".replace("  ", " ")]
        parts.append(prose(parser.description))
        for section in [None, *parser._action_groups[2:]]:
            actions = (section and section._group_actions) or [
                a for g in parser._action_groups[:2] for a in g._group_actions
            ]
            rows = [flag(each, formatter) for each in actions if each.dest != "help"]
            if section:
                parts.append(f"**{section.title.capitalize()}.** {prose(section.description or '')}".strip())
            parts.append(table(["Argument", "Meaning"], rows))
    return joined(*parts)


def flag(action, formatter):
    shown = [f"`{action.metavar or action.dest.upper()}`"]
    if action.option_strings:
        value = "" if action.nargs == 0 else f" {action.metavar or action.dest.upper()}"
        shown = [f"`{each}{value}{' ...' * (action.nargs == '+')}`" for each in action.option_strings]
    text = action.help and formatter._expand_help(action)
    text = text and re.sub(r"\.? \(default: (.*)\)$", r". Default: \1", text)
    meaning = prose(text.rstrip(".") + ".") if text and action.help.endswith(".") else sentence(text, shown[0])
    return [", ".join(shown), meaning + (f" Values: {codes(action.choices)}." if action.choices else "")]


def routes():
    config, model_info = ServeConfig(model="toy"), ModelInfo(*inspect_model(str(ROOT / "examples/shapes/model")))
    gateway = SimpleNamespace(config=config, admission=Admission(config), model_info=model_info)  # no route is called
    app = build_routes(gateway, guard.Keys(None, None), {})
    document = app.openapi()
    schemas = document["components"]["schemas"]

    def fields_of(part):
        """The properties of a request's or a reply's schema, and the names of the required ones."""
        schema = next(iter(part.get("content", {"": {}}).values())).get("schema", {})
        schema = schemas[schema["$ref"].rpartition("/")[2]] if "$ref" in schema else schema
        return schema.get("properties", {}), schema.get("required", ())

    def row(name, schema, required, description):
        return [
            f"`{name}`",
            type_of(schema),
            f"{'Required. ' * required}{prose(' '.join(description.split()))}".strip(),
        ]

    sections = {}
    for route, path, method in each_route(app, document):
        operation = document["paths"][path][method]
        key = guard._rules_of(SimpleNamespace(scope={"route": route})).key
        body, reply = operation.get("requestBody", {}), operation["responses"]["200"]
        properties, required = fields_of(body)
        given = [each for each in operation.get("parameters", ()) if each["in"] == "query"]
        query = [row(each["name"], each["schema"], each["required"], each.get("description", "")) for each in given]
        facts = [f"Key: { {'none': 'none', 'any': '`api_key` or `generate_key`'}.get(key, '`api_key`') }"]
        facts += [f"Body: {codes(body['content'])}"] if body else []
        names = f". The JSON has {codes(found)}" if (found := fields_of(reply)[0]) else ""
        facts.append(f"Reply: {codes(reply['content'])}{names}")
        sections.setdefault(operation["tags"][0], []).extend(
            [
                f"### {method.upper()} {path}",
                sentence(operation.get("description"), path),
                "\n".join(f"- {each}" for each in facts),
                table(["Query", "Type", "Meaning"], query),
                table(
                    ["Field", "Type", "Meaning"],
                    [row(name, s, name in required, s.get("description", "")) for name, s in properties.items()],
                ),
            ]
        )
    return joined(*(joined(f"## {tag.capitalize()}", *parts) for tag, parts in sections.items()))


def each_route(router, document):
    for route in router.routes:
        if inner := getattr(route, "original_router", None):
            yield from each_route(inner, document)
        for method in sorted(map(str.lower, getattr(route, "methods", ()))):
            if method in document["paths"].get(route.path_format, ()):
                yield route, route.path_format, method


def type_of(schema):
    if options := schema.get("anyOf") or schema.get("oneOf"):
        kinds = [kind for each in options for kind in type_of(each).split(" or ") if kind != "null"]
        return " or ".join(dict.fromkeys(kinds))
    if values := schema.get("enum") or [schema[key] for key in schema.keys() & {"const"}]:
        return " or ".join(f"`{json.dumps(each).strip(chr(34))}`" for each in values)
    is_file = "contentMediaType" in schema or schema.get("format") == "binary"
    return "file" if is_file else schema.get("type", "object" if "$ref" in schema else "any")


def source_of(thing):
    lines = textwrap.dedent(inspect.getsource(inspect.unwrap(thing))).splitlines()
    return ast.parse("\n".join(lines)).body[0], lines


def described(thing, name):
    """A docstring's text, and a table's rows for the options at its end."""
    assert inspect.getdoc(thing), f"{name} needs a docstring"
    text, _, listed = inspect.getdoc(thing).partition("\nOptions:\n")
    rows = []
    for option, rest in re.findall(r"^    (\w+): (.*(?:\n        .*)?)", listed, re.MULTILINE):
        kind, _, meaning = rest.rpartition("\n        ")
        rows.append([f"`{option}`", f"`{kind.removesuffix(' | None')}`" if kind else "", prose(meaning)])
    return prose(text.strip()), rows


def options(path, without=None):
    """The keyword options of a function, apart from those that another one has too."""
    rows = described(pkgutil.resolve_name(f"rlserve.{path}"), path)[1]
    others = described(pkgutil.resolve_name(f"rlserve.{without}"), without)[1] if without else ()
    rows = [row for row in rows if row not in others]
    if any(kind for _, kind, _ in rows):
        return table(["Option", "Type", "Meaning"], rows)
    return table(["Option", "Meaning"], [row[::2] for row in rows])


def signature(thing, called):
    node, _ = source_of(thing)
    node.args.args = [each for each in node.args.args if each.arg not in ("self", "cls")]
    for each in ast.walk(node.args):
        if isinstance(each, ast.arg):
            each.annotation = None
    result = f" -> {ast.unparse(node.returns)}" if node.returns and ast.unparse(node.returns) != "None" else ""
    if called.endswith(".stream"):  # the blocking twin of an async generator
        result = " -> Iterator[Batch]"
    arguments = re.sub(r"=[A-Z_]{2,}\b", "=...", ast.unparse(node.args))  # the names of private constants
    wrapped = textwrap.fill(f"{called}({arguments}){result}", 76, subsequent_indent="    ")
    return f"```text\n{wrapped}\n```"


def function(thing, title, called):
    return joined(f"### {title}", signature(thing, called), described(thing, title)[0])


def functions(module, *names):
    module = ".".join(filter(None, ["rlserve", module]))
    return joined(*(function(pkgutil.resolve_name(f"{module}.{name}"), name, f"{module}.{name}") for name in names))


def summary(path):
    return prose(ast.get_docstring(source_of(pkgutil.resolve_name(f"rlserve.{path}"))[0]) or "")


def constructor(path):
    return joined(signature(pkgutil.resolve_name(f"rlserve.{path}").__init__, f"rlserve.{path}"), summary(path))


def attributes(path):
    """A class's docstring, with a table of its attributes and properties. An attribute is described by its comment."""
    kind = pkgutil.resolve_name(f"rlserve.{path}")
    node, lines = source_of(kind)
    constructor = [each for method in node.body if getattr(method, "name", "") == "__init__" for each in method.body]
    rows = []
    for each in node.body + constructor:
        target = (
            each.target
            if isinstance(each, ast.AnnAssign)
            else each.targets[0]
            if isinstance(each, ast.Assign)
            else None
        )
        name = getattr(target, "id" if each in node.body else "attr", "_")
        if not name.startswith("_") and not inspect.isfunction(vars(kind).get(name)):
            beside = re.search(r"  # (?!type:)(.*)", lines[each.end_lineno - 1])
            above = re.search(r"(^ *# .*\n)*\Z", "\n".join(lines[: each.lineno - 1]) + "\n", re.MULTILINE)[0]
            rows.append([f"`{name}`", sentence(beside[1] if beside else above.replace("# ", ""), f"{path}.{name}")])
    for name, member in vars(kind).items():
        if isinstance(member, property) and not name.startswith("_"):
            rows.append([f"`{name}`", sentence(member.__doc__, f"{path}.{name}")])
    return joined(summary(path), table(["Attribute", "Meaning"], rows))


def methods(path, *only):
    kind = pkgutil.resolve_name(f"rlserve.{path}")
    names = only or [name for name in vars(kind) if not name.startswith("_") and not name.endswith("_async")]
    found = {f"{kind.__name__}.{name}": getattr(kind, name) for name in names}
    return joined(*(function(each, title, title) for title, each in found.items() if inspect.isroutine(each)))


def error_classes():
    kinds = [each for each in vars(errors).values() if inspect.isclass(each) and issubclass(each, errors.RLServeError)]
    rows = []
    for each in kinds[1:]:
        bases = [base.__name__ for base in each.__bases__ if base is not errors.RLServeError]
        meaning = sentence(each.__doc__, each) + (f" A subclass of {codes(bases)}." if bases else "")
        rows.append([f"`{each.__name__}`", f"{each.status} `{each.code}`", meaning])
    return table(["Error", "Over HTTP", "Meaning"], rows)


def pages():
    """The text that each page with generated parts should have, by its file's name."""
    texts = {page.name: page.read_text(encoding="utf-8") for page in sorted(FOLDER.glob("*.md"))}
    return {
        name: PART.sub(lambda part: f"{part[1]}\n{eval(part[2])}\n\n{part[3]}", text)
        for name, text in texts.items()
        if PART.search(text)
    }


if __name__ == "__main__":
    for name, text in pages().items():
        (FOLDER / name).write_text(text, encoding="utf-8")
