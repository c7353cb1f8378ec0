"""The capstone's referee: it sends the requests, keeps the clock and checks the answers.

The engine runs in another process, so the requests still to come and all the counts are out of its
reach. This package imports nothing of any engine's, and is copied into the student's folder.
"""


class Foul(Exception):
    """The engine broke a rule, and scores nothing."""
