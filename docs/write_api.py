"""Write api.md: an index of the public names, and then each one's signature and whole docstring.

The docstrings are in Google's style. Their examples become `pycon` blocks, which tests/manual.py does not take for
a page's program. tests/docs/test_docstrings.py runs them.
"""

import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import perfkit

GUIDES = {
    "perfkit": "[compiling](compile.md), [checkpoints](checkpoints.md), [memory](memory.md) and [meshes](meshes.md)",
    "perfkit.kernels": "[kernels](kernels.md)",
    "perfkit.tuning": "[tuning](tuning.md)",
    "perfkit.native": "[custom kernels](native.md)",
    "perfkit.cache": "[the cache](cache.md#perfkitcache)",
    "perfkit.benchmarking": "[measuring](measuring.md)",
    "perfkit.xla": "[XLA helpers](xla.md)",
}
# Only perfkit makes these, so their constructors are not shown.
NOT_BUILT_BY_HAND = ("CompiledFunction", "CompiledKernel", "Kernel", "Status")
LIST_SECTIONS = ("Args", "Attributes", "Raises", "Warns")
SECTIONS = (*LIST_SECTIONS, "Returns", "Yields", "Note", "Example", "Examples")
WIDTH = 100
HEAD = """# API reference

<!-- ruff would reformat the examples. -->
<!-- fmt:off -->

These names and [the command](command.md) are the public interface. `python docs/write_api.py` writes this page from
their docstrings, which `help(name)` shows too.

## Index"""


def page() -> str:
    """The whole of api.md."""
    index = [HEAD]
    reference = []
    first_paths: dict[Any, str] = {}  # A value that two modules export is described under the first.
    for module_path, guides in GUIDES.items():
        rows = [f"| In `{module_path}` | Summary |", "|---|---|"]
        reference += [f"## `{module_path}`", f"See {guides}."]
        for name, value in public_values(module_path):
            path = f"{module_path}.{name}"
            first_path = first_paths.setdefault(value, path)
            if first_path == path:
                about = summary(value)
                reference += describe(path, value)
            else:
                about = f"The same as `{first_path}`."
            rows.append(f"| [`{name}`](#{anchor(first_path)}) | {about} |")
        index.append("\n".join(rows))
    return "\n\n".join([*index, *reference]) + "\n"


def public_values(module_path: str) -> Iterator[tuple[str, Any]]:
    """A module's public names and their values, alphabetically, with errors and warnings last."""
    module = perfkit
    if module_path != "perfkit":
        module = getattr(perfkit, module_path.removeprefix("perfkit."))
    for name in sorted(module.__all__, key=lambda name: (name.endswith(("Error", "Warning")), name.lower())):
        if f"{module_path}.{name}" not in GUIDES:
            yield name, getattr(module, name)


def anchor(path: str) -> str:
    return path.lower().replace(".", "")


def summary(value: Any) -> str:
    """The first paragraph of a docstring, for a table's cell."""
    paragraph = docstring(value).partition("\n\n")[0]
    return " ".join(paragraph.split()).replace("|", "&#124;")


def docstring(value: Any) -> str:
    text = inspect.getdoc(value)
    if not text:
        raise ValueError(f"{value!r} is public, so it needs a docstring.")
    return text


def describe(path: str, value: Any) -> Iterator[str]:
    """The Markdown blocks for one public name, and for its public methods and properties."""
    name = path.rpartition(".")[2]
    yield f"### `{path}`"
    if inspect.isclass(value) and issubclass(value, BaseException):
        bases = ", ".join(base.__name__ for base in value.__bases__)
        yield f"```text\nclass {name}({bases})\n```"
    elif name not in NOT_BUILT_BY_HAND:
        yield signature(name, value)
    yield from markdown(docstring(value))
    if not inspect.isclass(value):
        return
    for member_name, definition in vars(value).items():
        is_call = member_name == "__call__" and definition.__doc__ is not None
        if member_name.startswith("_") and not is_call:
            continue
        member = getattr(value, member_name)
        is_method = inspect.isroutine(member) and callable(member)  # A named tuple's fields count as routines too.
        if is_method or isinstance(member, property):
            yield f"#### `{name}.{member_name}`"
            if is_method:
                yield signature(member_name, member)
            yield from markdown(docstring(member))


def signature(name: str, function: Any) -> str:
    """A code block with the function's parameters and defaults. Types are left to the docstring."""
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    text = re.sub(r"<function (\w+) at \w+>", r"\1", str(inspect.Signature(parameters)))
    indent = " " * len(f"{name}(")
    return f"```text\n{textwrap.fill(name + text, WIDTH, subsequent_indent=indent, break_on_hyphens=False)}\n```"


def markdown(text: str) -> Iterator[str]:
    """The Markdown blocks of a Google-style docstring."""
    # A section is its title and the indented or empty lines that follow.
    section = re.compile(rf"^({'|'.join(SECTIONS)}):\n((?: .*\n|\n)*)", re.MULTILINE)
    text += "\n"
    position = 0
    for match in section.finditer(text):
        yield from paragraphs(text[position : match.start()])
        position = match.end()
        title = match[1]
        body = textwrap.dedent(match[2])
        yield f"**{title}**"
        if title in LIST_SECTIONS:
            yield bullets(body)
        else:
            yield from paragraphs(body)
    yield from paragraphs(text[position:])


def paragraphs(text: str) -> Iterator[str]:
    """Prose as it is, and doctests in code blocks. As in `doctest`, one runs from `>>>` to the next empty line."""
    for paragraph in re.split(r"\n\n+", text.strip("\n")):
        prose, prompt, rest = paragraph.partition(">>> ")
        if prose.strip():
            yield prose.rstrip()
        if prompt:
            yield f"```pycon\n{prompt}{rest}\n```"


def bullets(text: str) -> str:
    """A list with one item for each `name: description`. Indented lines continue an item."""
    items = []
    for entry in re.split(r"\n+(?=\S)", text.strip()):
        names, colon, description = " ".join(entry.split()).partition(": ")
        if colon:
            items.append(f"- `{names}`: {description}")
        else:
            items.append(f"- {names}")
    return "\n".join(items)


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(page(), encoding="utf-8")
