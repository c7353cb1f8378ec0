"""Tools for readers, instructors and maintainers: `python -m course --help`."""


class CourseError(ValueError):
    """A mistake that the user can put right. The command line shows it as one line."""
