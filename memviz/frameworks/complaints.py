"""The errors that every framework words alike."""

from collections.abc import Collection

from memviz.core.errors import MissingFrameworkError, ShapeError, listing, suggestion


def not_importable(
    title: str, package: str, error: Exception, advice: str
) -> MissingFrameworkError:
    absent = isinstance(error, ImportError) and error.name == package
    cause = "is not installed" if absent else f"cannot be imported ({error})"
    return MissingFrameworkError(f"This needs {title}, which {cause}. {advice}")


def unknown_input(owner: str, name: str, inputs: Collection[str]) -> ShapeError:
    return ShapeError(
        f"The {owner} has no input {name!r}.{suggestion(str(name), inputs)} "
        f"Its inputs are {listing(inputs)}."
    )


def as_clause(text: str) -> str:
    """A framework's message on one line and of bounded length, to stand inside a sentence."""
    return " ".join(text.split())[:400].rstrip(".: ")
