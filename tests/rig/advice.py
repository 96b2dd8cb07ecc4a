"""Following what portleak prints, as someone who copies it into a shell."""

import re

from rig.system import Result, sh


def words(result: Result) -> str:
    """What it has printed, without the line breaks that the screen's width has put in."""
    return " ".join(result.out.split())


def follow(result: Result, beginning: str) -> Result:
    """Runs the printed command that begins so."""
    found = re.search(rf"^\s+({re.escape(beginning)}.*)$", result.out, re.MULTILINE)
    assert found, result.out
    return sh(found[1])
