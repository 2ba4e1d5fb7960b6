"""MkDocs hooks, so that the pages read as well in the repository as on the site."""

import ast
import posixpath
import re
from pathlib import Path

import griffe
from mkdocs.structure.files import File

ROOT = Path(__file__).resolve().parents[1]
LINK = re.compile(r"\]\((\.\./[^)#]+)")
PUBLIC_NAMES = re.compile(r"^<!-- public names of ([\w.]+) -->$", re.MULTILINE)
COPIES = "repository"
CODE_OR_BRACKETS = re.compile(r"(`[^`]*`)|\](\s?)\[")


class ShapesAsText(griffe.Extension):
    """Markdown would read a docstring's shape ([time,] [field,] *space) as a link."""

    def on_instance(self, *, obj, **_):
        if obj.docstring:
            obj.docstring.value = CODE_OR_BRACKETS.sub(lambda match: match[1] or f"]{match[2]}\\[", obj.docstring.value)


def on_files(files, config):
    """Add a text copy of each file outside docs/ that a page links to, such as an example."""
    for page in files.documentation_pages():
        for link in LINK.findall(page.content_string):
            path = _outside(page, link)
            if path and not files.get_file_from_path(_copy_of(path)):
                files.append(File.generated(config, _copy_of(path), abs_src_path=str(ROOT / path)))
    return files


def on_page_markdown(markdown, page, config, files):
    """Point such links at the copies, and list each package's public names for mkdocstrings."""

    def redirected(match):
        path = _outside(page.file, match[1])
        return "](" + posixpath.relpath(_copy_of(path), posixpath.dirname(page.file.src_uri)) if path else match[0]

    return PUBLIC_NAMES.sub(lambda match: _reference(match[1]), LINK.sub(redirected, markdown))


def _outside(page, link):
    """The link's target from the repository's root, if that is a file outside docs/."""
    path = posixpath.normpath(posixpath.join("docs", posixpath.dirname(page.src_uri), link))
    return path if not path.startswith("docs/") and (ROOT / path).is_file() else None


def _copy_of(path):
    return f"{COPIES}/{path}.txt"


def _reference(package):
    """A package's `__init__.pyi` lists its public names, and where each is defined."""
    entries = []
    stub = ROOT.joinpath(*package.split("."), "__init__.pyi")
    for statement in ast.parse(stub.read_text("utf-8")).body:
        if isinstance(statement, ast.ImportFrom):
            for name in statement.names:
                definition = ".".join(filter(None, (package, statement.module, name.name)))
                public = name.asname or name.name
                options = f"    options:\n      heading: {package}.{public}\n      toc_label: {public}\n"
                entries.append((public.lower(), f"::: {definition}\n{options}"))
    return "\n".join(text for _, text in sorted(entries))
