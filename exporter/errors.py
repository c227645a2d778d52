"""The one kind of failure that users see without a traceback."""


class ExporterError(Exception):
    """One or more problems, each a line that names the thing, the value and the remedy."""

    def __init__(self, *problems: str) -> None:
        super().__init__("\n".join(problems))
        self.problems = problems
