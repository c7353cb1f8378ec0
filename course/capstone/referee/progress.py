"""Progress bars. They go to standard error, and leave nothing behind."""

from typing import NoReturn

from tqdm import tqdm


def bar(title: str, total: int, shown: bool) -> "tqdm[NoReturn]":
    layout = "{desc} {bar:20} {n} of {total} requests, {elapsed}"
    # With `miniters=0` the seconds tick on even while no request is finished.
    return tqdm(
        desc=title,
        total=total,
        bar_format=layout,
        mininterval=0.5,
        miniters=0,
        leave=False,
        disable=not shown,
    )
